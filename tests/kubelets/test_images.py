import pytest

from tests.kubelets.images import PREFIX, ROOT, packages_in

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

LOCKED = set((ROOT / "requirements.lock").read_text().split())


def test_the_engines_image_adds_what_is_missing_and_changes_nothing(site):
    before, after = (packages_in(site, image) for image in ("localhost/vllm", f"{PREFIX}/vllm:1"))
    assert before <= after
    assert any(each.startswith("numpy==") for each in before - LOCKED), "the lock must tempt it to change one"
    added = {each.partition("==")[0] for each in (after - before) & LOCKED}
    assert added >= {"obstore", "xxhash", "zstandard"}
    assert not added & {"kubernetes", "kopf"}
    assert [each.partition("==")[0] for each in after - before - LOCKED] == ["enginefleet"]


def test_the_operators_image_holds_locked_packages_and_no_torch(site):
    added = packages_in(site, f"{PREFIX}/operator:1") - packages_in(site, "localhost/python")
    assert [each.partition("==")[0] for each in added - LOCKED] == ["enginefleet"]
    assert not any(each.startswith("torch") for each in added)
