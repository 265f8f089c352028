"""The registry of patches."""

import pytest

from nbdist._torch import names
from nbdist._torch import patches as registry


@pytest.fixture
def patches(monkeypatch):
    """An empty registry."""
    for name, empty in {"_installed": [], "_failed": {}, "_replaced": set()}.items():
        monkeypatch.setattr(registry, name, empty)
    return registry


@pytest.fixture
def owner():
    class Base:
        inherited = "old"

    class Owner(Base):
        @staticmethod
        def static():
            return "old"

    return Owner


def test_a_feature_that_works_stays(patches, owner):
    with patches.feature("one"):
        patches.replace(owner, "inherited", "new")
    assert (owner.inherited, patches.installed(), patches.failed()) == ("new", ["one"], {})


def test_a_missing_name_rolls_the_whole_feature_back(patches, owner):
    before, undone = dict(vars(owner)), []
    with patches.feature("one"):
        patches.on_rollback(lambda: undone.append("hook"))
        patches.on_rollback(lambda: 1 / 0)
        patches.replace(owner, "inherited", "new")
        patches.replace(owner, "static", "new")
        patches.replace(owner, "static", "newer")
        patches.replace(owner, "moved", "new")
    assert (dict(vars(owner)), undone, patches.installed()) == (before, ["hook"], [])
    assert "moved" in patches.failed()["one"]


def test_an_inner_feature_fails_alone_but_falls_with_the_outer(patches, owner):
    with patches.feature("outer"):
        with patches.feature("broken"):
            patches.replace(owner, "moved", "new")
        with patches.feature("inner"):
            patches.replace(owner, "inherited", "new")
        seen = owner.inherited, patches.installed()
        raise RuntimeError
    assert seen == ("new", ["inner"])
    assert (owner.inherited, patches.installed(), list(patches.failed())) == ("old", [], ["broken", "outer"])


def test_a_private_attribute_that_has_moved_is_not_assigned(owner):
    names.assign(owner, "inherited", "new")
    with pytest.raises(AttributeError, match="_moved"):
        names.assign(owner, "_moved", "new")
    assert owner.inherited == "new" and not hasattr(owner, "_moved")
