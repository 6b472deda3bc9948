import pytest
from PIL import Image, ImageDraw, ImageFont


@pytest.fixture(scope="session")
def lines():
    return ["Plait runs trained networks", "Invoice 20417 is due in March", "Upside down"]


@pytest.fixture(scope="session")
def page(lines):
    """The lines, of which the last is turned over so that the classifier has something to find."""
    image = Image.new("RGB", (544, 224), "ivory")
    for index, line in enumerate(lines):
        strip = Image.new("RGB", (544, 64), "ivory")
        ImageDraw.Draw(strip).text((24, 12), line, "navy", ImageFont.load_default(32))
        image.paste(strip.rotate(180) if line == lines[-1] else strip, (0, 16 + 64 * index))
    return image
