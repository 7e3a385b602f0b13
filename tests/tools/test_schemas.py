"""Whatever a server calls a schema, a model API gets a valid one."""

from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from runtime.tools._schema import portable_schema

KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "required", "items", "prefixItems", "additionalProperties", "anyOf", "allOf", "not"),
        *("enum", "$ref", "$defs", "$id", "description", "minimum", "exclusiveMinimum", "multipleOf", "minItems"),
        *("maxLength", "uniqueItems", "examples", "default", "dependentRequired"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2.5, float("inf"), "array", "str", "#", "#/items/0", "#/properties/type"]),
    lambda value: st.lists(value, max_size=3) | st.dictionaries(KEYWORDS, value, max_size=4),
    max_leaves=12,
)


@given(st.dictionaries(KEYWORDS, VALUES, max_size=6))
def test_any_schema_becomes_valid(schema):
    Draft202012Validator.check_schema(portable_schema(schema))


def test_a_tuple_of_an_older_draft_keeps_its_meaning():
    pair = [{"type": "string"}, {"type": "integer"}]
    schema = portable_schema({"properties": {"pair": {"type": "array", "items": pair}}})
    assert schema["properties"]["pair"] == {"type": "array", "prefixItems": pair, "items": {}}


def test_only_references_that_lead_somewhere_are_kept():
    references = {"a": "#/$defs/a~1b", "b": "#", "c": "#/$defs/gone", "d": "other.json#/$defs/a~1b"}
    properties = {name: {"$ref": each} for name, each in references.items()}
    schema = portable_schema({"properties": properties, "$defs": {"a/b": {"type": "string"}}})
    assert schema["properties"] == properties | {"c": {}, "d": {}}
