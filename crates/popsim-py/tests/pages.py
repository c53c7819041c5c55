"""Reading a page in the browser."""


def rows(page, container):
    return page.locator(f"{container} tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def picture(page, canvas):
    return page.locator(canvas).evaluate("canvas => canvas.toDataURL()")
