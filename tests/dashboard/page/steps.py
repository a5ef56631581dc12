"""What a user does on the page."""

from urllib.parse import urlencode

LONG = 150_000  # milliseconds, for a model to load
MARKUP = (
    "<script>window.wasRun = 1</script> ![a](/planted.png) "
    "<img src=/planted.png onerror='window.wasRun = 1'> ${window.wasRun = 1} {{value}} @children"
)


def visit(page, dashboard, tab, **picks):
    page.goto(f"{dashboard.url}/?{urlencode({'tab': tab, **picks})}")


def open_tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def box(page, label):
    return page.get_by_label(label, exact=True)


def unfold(page, title):
    page.locator("summary", has_text=title).first.click()
