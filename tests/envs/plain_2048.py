"""2048 in plain Python, written from the rules."""

NAMES = ("Up", "Right", "Down", "Left")


def slid(grid, name):
    """The grid after a slide, before its new tile, and the points made."""
    if name in ("Up", "Down"):
        lines, points = slid(list(zip(*grid, strict=True)), "Left" if name == "Up" else "Right")
        return [list(row) for row in zip(*lines, strict=True)], points
    order, rows, points = 1 if name == "Left" else -1, [], 0
    for row in grid:
        waiting, done = [x for x in row[::order] if x], []
        while waiting:
            done.append(waiting.pop(0))
            if waiting and waiting[0] == done[-1]:
                done[-1] += waiting.pop(0)
                points += done[-1]
        rows.append((done + [0] * (len(row) - len(done)))[::order])
    return rows, points


def possible(grid):
    return [name for name in NAMES if slid(grid, name)[0] != grid]


def shown(grid, score):
    valid = ", ".join(f"{NAMES.index(name)}({name})" for name in possible(grid)) or "None"
    return "\n".join(
        [
            "Current 2048 Grid:",
            *(f"Row {number}: {row}" for number, row in enumerate(grid, 1)),
            "",
            f"Valid Actions: {valid}.",
            "Goal: Merge same numbers to reach 2048.",
            f"Current Score: {score}",
            "What is your next move?",
        ]
    )
