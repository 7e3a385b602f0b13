"""What becomes of a run whose session has an unfinished one. A client reads this, so it imports no library."""

from typing import Literal

OnBusy = Literal["parallel", "queue", "steer", "interrupt", "reject"]
