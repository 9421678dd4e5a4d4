"""Arrays, tensors and images, to plain data and back.

A value's "form" is the map that zaku uses for it, with the value's kind under `ztype`.
"""

import io
import sys
from typing import Any

Form = dict[str, Any]

_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}
# PIL reads some other formats by running a program, such as Ghostscript.
_IMAGE_FORMATS = ["PNG", "TIFF", "JPEG", "GIF", "BMP", "WEBP", "PPM", "ICO", "TGA", "JPEG2000"]


class _Counter(io.RawIOBase):
    """A file that keeps only its length."""

    length = 0

    def write(self, data: Any) -> int:
        self.length += len(data)
        return len(data)


def describe(value: Any) -> Form | None:
    """The form of `value`, if it has one."""
    match _ztype(value):
        case "numpy.ndarray":
            return _describe_array(value)
        case "torch.Tensor":
            return _describe_tensor(value, sys.modules["torch"])
        case "image":
            return _describe_image(value)
    return None


def size(value: Any, compress: bool) -> int:
    """The bytes of data in the form of `value`, or 0. An image is raw pixels unless `compress`."""
    match _ztype(value):
        case "numpy.ndarray":
            return int(value.nbytes)
        case "torch.Tensor":
            return int(value.numel() * value.element_size())
        case "image" if compress and value.mode in _PNG_MODES:
            _save_png(value, counter := _Counter())
            return counter.length
        case "image":
            return len(value.crop((0, 0, value.width, 1)).tobytes()) * int(value.height)
    return 0


def _ztype(value: Any) -> str | None:
    """zaku's name for the value's kind. Only a library that is imported can have made the value."""
    if (numpy := sys.modules.get("numpy")) and type(value) in (numpy.ndarray, numpy.memmap):
        return "numpy.ndarray"
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return "torch.Tensor"
    if (pil := sys.modules.get("PIL.Image")) and isinstance(value, pil.Image):
        return "image"
    return None


def unwrap_scalar(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    is_scalar = numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biufU"
    return value.item() if is_scalar else value


def zaku_reads(form: Form) -> bool:
    """zaku reads tensors through numpy, which lacks some of torch's types."""
    return not form.get("dtype", "").startswith(("bfloat", "float8", "float4", "complex32"))


def build(form: Form) -> Any:
    builders = {"numpy.ndarray": _build_array, "torch.Tensor": _build_tensor, "image": _build_image}
    # zaku's client sends a user's dict that happens to have a `ztype` just as it is.
    return builders.get(str(form["ztype"]), dict)(form)


def _describe_array(array: Any) -> Form:
    if array.dtype.hasobject or array.dtype.kind == "V":
        raise TypeError(f"an array of dtype {array.dtype} is not plain data")
    dtype = str(array.dtype)
    return {"ztype": "numpy.ndarray", "b": array.tobytes(), "dtype": dtype, "shape": array.shape}


def _describe_tensor(tensor: Any, torch: Any) -> Form:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError("only dense, unquantized tensors are plain data")
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return {
        "ztype": "torch.Tensor",
        "b": flat.view(torch.uint8).numpy().tobytes(),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
    }


def _describe_image(image: Any) -> Form:
    if image.mode == "YCbCr":
        raise TypeError("no lossless file holds a YCbCr image; convert it to RGB")
    # Never the image's own format: saving a JPEG again would change its pixels.
    file = io.BytesIO()
    if image.mode in _PNG_MODES:
        _save_png(image, file)
    else:
        image.save(file, "TIFF", compression="raw")
    return {"ztype": "image", "b": file.getvalue()}


def _save_png(image: Any, file: io.IOBase) -> None:
    image.save(file, "PNG", compress_level=1)


def _build_array(form: Form) -> Any:
    import numpy

    return numpy.frombuffer(form["b"], form["dtype"]).reshape(form["shape"]).copy()


def _build_tensor(form: Form) -> Any:
    import torch

    dtype = getattr(torch, form["dtype"])
    if not form["b"]:  # frombuffer refuses an empty buffer.
        return torch.empty(0, dtype=dtype).reshape(form["shape"])
    return torch.frombuffer(bytearray(form["b"]), dtype=dtype).reshape(form["shape"])


def _build_image(form: Form) -> Any:
    from PIL import Image

    image = Image.open(io.BytesIO(form["b"]), formats=_IMAGE_FORMATS)
    image.load()
    return image
