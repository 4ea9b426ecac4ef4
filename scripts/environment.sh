# Sourced by the other scripts: `use_environment EXTRA` makes .venv, installs the package with that extra, and activates it.

use_environment() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    if [ ! -x .venv/bin/pip ]; then
        local version
        version=$(cat .python-version)
        "${PYTHON:-python$version}" -m venv .venv || { echo "error: this needs Python $version; name it in PYTHON" >&2; exit 1; }
    fi
    export PATH="$PWD/.venv/bin:$PATH"
    # A copy of setup.cfg marks what is installed, so that later runs need no network.
    if ! cmp -s setup.cfg ".venv/installed-$1"; then
        python -m pip install --editable ".[$1]"
        # A test oracle. Its requirements would bring in Lightning, which the modules under test do not need.
        [ "$1" != dev ] || python -m pip install --no-deps taming-transformers==0.0.1
        cp setup.cfg ".venv/installed-$1"
    fi
}
