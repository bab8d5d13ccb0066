"""Finding and pressing things on the dashboard's pages."""

from playwright.sync_api import expect


def card(page, title):
    return page.get_by_role("region", name=title, exact=isinstance(title, str))


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def confirm(page, name, note=None):
    button(page, name).first.click()
    if note:
        page.get_by_label("Note").fill(note)
    button(page.get_by_role("dialog"), name).click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def saved(page, name):
    with page.expect_download() as download:
        button(page, name).first.click()
    return download.value.path()


def forgive(page, *marks):
    """The browser logs each refusal as an error."""
    page.faults[:] = [fault for fault in page.faults if not any(mark in fault for mark in marks)]
