"""TensorFlow's SavedModel: a directory with a bundle inside."""

from ..shared.base import Format


class SavedModelFormat(Format):
    name = "saved_model"
    inner_name = "variables/variables"
    signposts = ("saved_model.pb", "saved_model.pbtxt")


FORMAT = SavedModelFormat()
