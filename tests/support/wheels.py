"""Small wheels, so that installers have something real to install with no index."""

import zipfile


def write_wheel(folder, name, version, requires=(), module=True):
    """Its one module has the same name, and a VERSION."""
    info = f"{name}-{version}.dist-info"
    files = {
        **({f"{name}.py": f"VERSION = {version!r}\n"} if module else {}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {other}\n" for other in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"]))
