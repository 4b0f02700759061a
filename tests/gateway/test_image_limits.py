import base64
import io

import PIL.Image
import pytest

from agentic_rl.gateway.images import checked_part


def test_a_small_file_of_very_many_pixels_is_refused():
    PIL.Image.new("1", (6000, 6000)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    with pytest.raises(ValueError, match="6000 x 6000 has over"):
        checked_part({"type": "image_url", "image_url": url})
