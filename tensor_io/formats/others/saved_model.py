"""Finds the bundle inside the directory of a TensorFlow SavedModel."""

from ..shared.base import Format


class SavedModelFormat(Format):
    """It opens no file itself, and only says where the bundle is."""

    name = "saved_model"
    inner_name = "variables/variables"
    signposts = ("saved_model.pb", "saved_model.pbtxt")


FORMAT = SavedModelFormat()
