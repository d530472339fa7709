# Sourced by the other scripts. `prepare EXTRAS` makes sure that .venv holds difflab with those extras.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export TI_SKIP_VERSION_CHECK=ON

prepare() {
    local stamp="$root/.venv/installed-${1:-base}.toml"
    cmp -s "$root/pyproject.toml" "$stamp" && return
    if [ ! -x "$root/.venv/bin/pip" ]; then
        if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))'; then
            echo "difflab needs Python 3.11, 3.12 or 3.13. Name one: PYTHON=python3.12 $0" >&2
            exit 1
        fi
        "${PYTHON:-python3}" -m venv "$root/.venv"
    fi
    echo "Installing into $root/.venv. The first time takes a few minutes." >&2
    "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root${1:+[$1]}" >&2
    cp "$root/pyproject.toml" "$stamp"
}
