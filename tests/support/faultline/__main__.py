"""Run faultline, a fake model service with seeded faults, on 127.0.0.1."""

from __future__ import annotations

import argparse
import asyncio
from dataclasses import fields

from ._config import Config
from ._conversation import Json
from ._server import serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="0 picks a free port; the port is printed")
    parser.add_argument("--lifetime", type=float, default=600, help="exit after this many seconds")
    for spec in fields(Config):
        how: Json = {"action": "store_true"} if spec.default is False else {"type": type(spec.default)}
        parser.add_argument("--" + spec.name.replace("_", "-"), default=spec.default, help=spec.metadata["help"], **how)
    args = vars(parser.parse_args())
    port, lifetime = args.pop("port"), args.pop("lifetime")
    try:
        asyncio.run(serve(Config(**args), port, lifetime))
    except (ValueError, OverflowError, OSError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
