def tree(root, *names):
    """Empty files at `names`."""
    for name in names:
        write(root / name, "")
    return root


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path
