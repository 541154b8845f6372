#!/bin/bash
# Installs the programs that the tests run, where they are missing:
# from Debian where this user may, else from conda-forge into .services.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PATH:/usr/sbin:$PWD/.services/bin:$(echo /usr/lib/postgresql/*/bin | tr ' ' :)"

debian=() conda=()
want() { # program, Debian's package, conda-forge's package
    if command -v "$1" >/dev/null; then return; fi
    if [[ $2 && $may_apt ]]; then debian+=("$2"); elif [[ $3 ]]; then conda+=("$3"); else
        echo "The tests need $1. Install it, and run this again." >&2
        exit 1
    fi
}

sudo=$([[ $EUID == 0 ]] || echo sudo)
may_apt=$(command -v apt-get >/dev/null && { [[ ! $sudo ]] || sudo -n true 2>/dev/null; } && echo yes || true)
want redis-server redis-server redis-server
want initdb postgresql postgresql
want pgbouncer pgbouncer pgbouncer
want ffmpeg ffmpeg ffmpeg
want openssl openssl openssl
want chromium chromium ""
[[ $EUID != 0 ]] || want ip iproute2 ""
want weed "" seaweedfs
want docker-compose "" docker-compose
want llama-server "" "llama.cpp=*=cpu*"
want npm npm nodejs

if ((${#debian[@]})); then
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${debian[@]}" >/dev/null
fi
conda_into() { # folder, packages
    if ! tool=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "The tests need ${*:2} from conda-forge. Install micromamba, and run this again." >&2
        exit 1
    fi
    "$tool" "$([[ -d $1/conda-meta ]] && echo install || echo create)" \
        --yes --quiet --prefix "$PWD/$1" --override-channels -c conda-forge "${@:2}"
}
if ((${#conda[@]})); then conda_into .services "${conda[@]}"; fi
# An extension fits only the server that it was built for, so both come from one place.
[[ -x .services/pgvector/bin/postgres ]] || conda_into .services/pgvector pgvector postgresql
command -v dockerfile-utils >/dev/null ||
    npm install --silent --global --prefix .services dockerfile-utils@0.16.3
