"""The public interface is documented in numpydoc style. The tests use griffe, the parser behind the reference."""

import inspect

import griffe
import pytest

import blocknas


def is_defined_in_blocknas(definition):
    return definition.__module__.startswith("blocknas.")


def collect_public_definitions():
    """Map qualified names to the public functions and classes, and to the methods and properties of those classes."""
    definitions = {name: getattr(blocknas, name) for name in blocknas.__all__}
    for class_name, cls in inspect.getmembers(blocknas, inspect.isclass):
        for base in filter(is_defined_in_blocknas, cls.__mro__):
            for name, member in vars(base).items():
                is_routine = inspect.isfunction(member) or isinstance(member, property)
                if is_routine and not name.startswith("_"):
                    definitions.setdefault(f"{class_name}.{name}", member)
    return definitions


def parse_section(definition, kind):
    sections = griffe.Docstring(definition.__doc__ or "").parse("numpy", warnings=False)
    return [entry for section in sections if section.kind.value == kind for entry in section.value]


def list_parameter_names(definition):
    function = definition.__init__ if inspect.isclass(definition) else definition
    if not inspect.isfunction(function):  # a property, or the constructor of Exception
        return []
    return [name for name in inspect.signature(function).parameters if name != "self"]


DEFINITIONS = collect_public_definitions()


@pytest.mark.parametrize("name", DEFINITIONS)
def test_docstring_describes_each_parameter(name):
    definition = DEFINITIONS[name]
    assert definition.__doc__
    documented_names = [
        entry.name.lstrip("*") for entry in parse_section(definition, "parameters") if entry.description
    ]
    assert sorted(documented_names) == sorted(list_parameter_names(definition))


@pytest.mark.parametrize("name", [name for name, definition in DEFINITIONS.items() if inspect.isfunction(definition)])
def test_docstring_describes_return_value(name):
    (entry,) = parse_section(DEFINITIONS[name], "returns")
    assert entry.annotation
    assert entry.description


def test_definitions_include_inherited_methods_and_properties():
    assert {"run", "Result.scores", "Result.predict", "BlockNASRegressor.fit"} <= DEFINITIONS.keys()
