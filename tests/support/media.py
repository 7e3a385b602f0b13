"""Small images and PDFs."""

import base64
import struct
import zlib

from runtime import Attachment


def png(mark="", width=4, height=4):
    """Each `mark` gives other bytes, in which it can be found."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((1 + (width + 7) // 8) * height)))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"tEXt", f"Title\0{mark}".encode()) + pixels + chunk(b"IEND", b"")


def image(mark="shot", width=4, height=4):
    return Attachment(png(f"bytes of {mark}", width, height), "image/png", f"{mark}.png")


def pdf(mark="bill", pages=1):
    objects = b"".join(b"%d 0 obj <</Type /Page>> endobj\n" % n for n in range(2, pages + 2))
    data = b"%PDF-1.4\n1 0 obj <</Type /Pages>> endobj\n" + objects + f"%bytes of {mark}\n%%EOF".encode()
    return Attachment(data, "application/pdf", f"{mark}.pdf")


def base64_of(attachment):
    return base64.b64encode(attachment.data).decode()


def uploads(attachments):
    return [{"data": base64_of(each), "media_type": each.media_type, "name": each.name} for each in attachments]


def names_in(request):
    """Of the attachments whose bytes a request holds."""
    return [each.name for message in request.messages for each in message.attachments if each.data]


def take_picture():
    return ["Here.", image("isolated"), pdf()]


def sizes(one, more, *, last):
    return [len(each.data) for each in (one, *more, last)]
