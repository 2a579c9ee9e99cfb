#!/usr/bin/env bash
# Run the README's example from a wheel and from a git URL, each in an empty environment outside the
# checkout. The arguments are the Pythons to try. The git URL installs the last commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
awk '/^```python/ {on = 1; next} /^```/ {on = 0} on' "$root/README.md" > example.py
echo 'assert post["mix"].num_clusters == 3' >> example.py

for python in "$@"; do
    for source in wheel git; do
        "$python" -m venv --clear env
        url="git+file://$root"
        if [ "$source" = wheel ]; then
            env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$url"
            url="file://$(echo "$work"/dist/*.whl)"
        fi
        # Older pips refuse extras on a git URL without a host, so these come second.
        env/bin/pip install --quiet --no-compile "$url"
        env/bin/pip install --quiet --no-compile "numpyro-nonparam[demo]"
        MPLBACKEND=agg env/bin/python example.py > output.txt 2>&1 || { cat output.txt; exit 1; }
        env/bin/python -c 'import numpyro_nonparam.estimators' 2> error.txt || true
        grep -q 'numpyro-nonparam\[sklearn\]' error.txt
        echo "ok: $source on $(env/bin/python --version)"
    done
done
