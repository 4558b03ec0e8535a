"""Fixtures that compile small extensions."""

import pytest
from gain_library import HEAD, KERNEL
from native_programs import BUILT_IN, nvcc


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    (folder / "kernel.cu").write_text(BUILT_IN + KERNEL)
    (folder / "plugin.cpp").write_text("float gain = 1;")
    nvcc(folder / "kernel.o", "-c", folder / "kernel.cu")
    nvcc(folder / "libplugin.so", "-shared", folder / "plugin.cpp")
    return folder


@pytest.fixture
def build(parts, tmp_path):
    def build(source, *flags, name="libgain.so"):
        paths = f'#define HERE "{tmp_path}/gain"\n#define PLUGIN "{parts}/libplugin.so"\n'
        (tmp_path / "gain.cpp").write_text(paths + HEAD + source)
        return nvcc(tmp_path / name, "-shared", tmp_path / "gain.cpp", parts / "kernel.o", *flags)

    return build
