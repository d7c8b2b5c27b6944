"""The versioned state that pickles hold."""

from cgd._serialization.format_1 import migrate_format_1
from cgd._serialization.records import State, decode_value, encode_value

FORMAT = 2


def encode_state(attributes: State) -> State:
    """Encode an object's public attributes, and those of `_model` or `_solution` and `_schema`."""
    return {"format": FORMAT} | {name: encode_value(value) for name, value in attributes.items()}


def decode_state(state: State) -> State:
    state = dict(state)
    if (version := state.pop("format")) > FORMAT:
        raise ValueError(
            f"This model was stored in format {version}, and this version of cgd reads up to "
            f"format {FORMAT}. Upgrade cgd to load it."
        )
    if version == 1:
        migrate_format_1(state)
    return {name: decode_value(value) for name, value in state.items()}
