# shellcheck shell=bash
# Finds or installs the programs that the tests need. Source this under `set -euo pipefail`.
# Nothing here needs root, installs a system package or starts a service.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TOOLS=$REPO/target/tools
RELEASED_COMMIT=19c473602f7f96d6e17f75b4b855ff15f6f88511

say() { echo "tools: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# Tests that hold thousands of connections outgrow the usual soft limit.
raise_open_file_limit() {
    ulimit -Sn "$(ulimit -Hn)" || say "keeping the open-file limit at $(ulimit -Sn)"
}

# need_venv NAME REQUIREMENTS: a Python environment at $TOOLS/NAME.
need_venv() {
    local venv=$TOOLS/$1 requirements=$2
    cmp -s "$requirements" "$venv/requirements.txt" && return
    say "installing $venv"
    python3 -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check -r "$requirements"
    # Copied last, so that an interrupted install is redone.
    cp "$requirements" "$venv/requirements.txt"
}

need_python() {
    need_venv python "$REPO/tests/interop/requirements.txt"
    need_venv python-mcp1 "$REPO/tests/interop/requirements-mcp1.txt"
}

# unpack_debs PREFIX PACKAGE...: unpacks packages and the dependencies that the system lacks.
# With DEBIAN_SUITE set, they come from that release of Debian, with all of their dependencies.
unpack_debs() {
    local prefix=$1 state=$1/apt deb
    shift
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    # Private state needs no root; the hooks are cleared because they act on the system's.
    cat >"$state/config" <<CONFIG
Dir::State::Lists "$state/lists";
Dir::Cache "$state";
Debug::NoLocking "true";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
CONFIG
    if [[ -n ${DEBIAN_SUITE:-} ]]; then
        local keyring=/usr/share/keyrings/debian-archive-keyring.gpg
        echo "deb [signed-by=$keyring] http://deb.debian.org/debian $DEBIAN_SUITE main" >"$state/sources.list"
        touch "$state/status"
        cat >>"$state/config" <<CONFIG
Dir::Etc::SourceList "$state/sources.list";
Dir::Etc::SourceParts "-";
Dir::State::status "$state/status";
CONFIG
    fi
    apt-get -qq -c "$state/config" update
    apt-get -qq -c "$state/config" install --download-only --reinstall --no-install-recommends "$@"
    for deb in "$state"/archives/*.deb; do dpkg -x "$deb" "$prefix"; done
    rm -rf "$state"
}

# wrap_programs PREFIX PROGRAM...: launchers in PREFIX/bin that find the unpacked libraries,
# which keeps LD_LIBRARY_PATH away from cargo and everything else.
wrap_programs() {
    local prefix=$1 libraries program
    shift
    libraries=$(printf '%s:' "$prefix"/{usr/,}lib/*-linux-*)$prefix/usr/lib
    mkdir -p "$prefix/bin"
    for program; do
        printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$libraries" "$program" \
            >"$prefix/bin/${program##*/}"
        chmod +x "$prefix/bin/${program##*/}"
    done
}

# install_package PREFIX CONDA_NAME DEBIAN_NAME DEBIAN_PROGRAMS: puts programs in PREFIX/bin.
# DEBIAN_PROGRAMS is a glob relative to the root of the package.
install_package() (
    local prefix=$1 conda_name=$2 debian_name=$3 debian_programs=$4
    [[ -e $prefix/.installed ]] && return
    have micromamba || have apt-get || die "install $conda_name, or put micromamba on PATH and rerun"
    say "installing $prefix"
    umask 022 # Servers started by root run as another user.
    rm -rf "$prefix"
    if have micromamba; then
        micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$conda_name"
    else
        unpack_debs "$prefix" "$debian_name"
        # shellcheck disable=SC2086 # The glob is meant to expand.
        wrap_programs "$prefix" "$prefix"/$debian_programs
    fi
    touch "$prefix/.installed"
)

# server_can_reach PATH: Postgres refuses to run as root, so root's tests run it as uid 65534.
server_can_reach() {
    ((EUID != 0)) || python3 -c '
import os, sys
os.setgroups([]); os.setgid(65534); os.setuid(65534)
sys.exit(not os.access(sys.argv[1], os.X_OK))' "$1"
}

# Prints the directory of the system's Postgres, or nothing.
find_postgres() {
    local initdb
    initdb=$(command -v initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' | sort -V | tail -n 1) ||
        return 0
    # A link on PATH may not have the other programs beside it.
    dirname "$(readlink -f "$initdb")"
}

# Exports PG_BIN, the directory that holds initdb and postgres.
need_postgres() {
    PG_BIN=${PG_BIN:-$(find_postgres)}
    if [[ -z $PG_BIN ]]; then
        local prefix=$TOOLS/postgres
        (umask 022 && mkdir -p "$TOOLS")
        # A checkout in root's home directory is closed to other users.
        server_can_reach "$TOOLS" || prefix=/var/cache/arrestor-test-postgres
        install_package "$prefix" postgresql postgresql 'usr/lib/postgresql/*/bin/*'
        PG_BIN=$prefix/bin
    fi
    [[ -x $PG_BIN/initdb && -x $PG_BIN/postgres ]] || die "no initdb and postgres in $PG_BIN; set PG_BIN"
    server_can_reach "$PG_BIN/postgres" || die "uid 65534 cannot run $PG_BIN/postgres; set PG_BIN"
    export PG_BIN
}

# The MCP conformance suite does not start on anything older.
is_node_22() { "$1" -e 'process.exit(parseInt(process.versions.node) >= 22 ? 0 : 1)' 2>/dev/null; }

# Node at $TOOLS/node/bin/node, and the pinned packages in tests/interop/node/node_modules.
need_node() (
    local prefix=$TOOLS/node
    if ! is_node_22 "$prefix/bin/node"; then
        rm -rf "$prefix"
        if is_node_22 node; then
            mkdir -p "$prefix/bin"
            # The program itself, because a version manager's shim fails in an empty environment.
            ln -s "$(node -p process.execPath)" "$prefix/bin/node"
        else
            have micromamba || die "install Node 22 or later, or put micromamba on PATH and rerun"
            say "installing $prefix"
            micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge nodejs=22
        fi
    fi
    need_node_modules "$REPO/tests/interop/node"
)

# need_node_modules FOLDER: the packages in its lock file.
need_node_modules() (
    local programs=$TOOLS/node/bin
    cd "$1" || return
    cmp -s package-lock.json node_modules/.installed && return
    [[ -x $programs/npm ]] || have npm || die "install npm and rerun"
    say "installing $PWD/node_modules"
    env PATH="$programs:$PATH" npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error
    # Copied last, so that an interrupted install is redone.
    cp package-lock.json node_modules/.installed
)

# Claude Code, Codex and opencode in $TOOLS/agents/bin. Call need_node first.
need_agents() {
    local modules=$REPO/tests/agents/node/node_modules program
    need_node_modules "${modules%/*}"
    mkdir -p "$TOOLS/agents/bin"
    # The packages are optional, so that npm takes only this processor's. It also forgives a failed download.
    for program in "$modules"/{@anthropic-ai/claude-code-*/claude,@openai/codex-*/vendor/*/bin/codex,opencode-*/bin/opencode}; do
        if [[ ! -x $program ]]; then
            rm -f "$modules/.installed"
            die "npm did not install $program; these tests need Linux with glibc, on x86-64 or Arm64"
        fi
        ln -sf "$program" "$TOOLS/agents/bin/"
    done
}

# A launcher at $TOOLS/chromium/bin/chromium, for the one on PATH or else Debian's: conda-forge has none.
need_chromium() {
    local prefix=$TOOLS/chromium launcher=$TOOLS/chromium/bin/chromium launch libraries
    "$launcher" --version &>/dev/null && return
    rm -rf "$prefix"
    mkdir -p "$prefix/bin"
    if have chromium; then
        launch=("$(command -v chromium)")
    else
        have apt-get || die "put chromium on PATH and rerun"
        say "installing $prefix"
        unpack_debs "$prefix" chromium fonts-dejavu-core
        # The system may have no fonts, and Chromium cannot lay out text without one.
        cat >"$prefix/fonts.conf" <<CONFIG
<fontconfig>
  <dir>$prefix/usr/share/fonts</dir>
  <cachedir>$prefix/font-cache</cachedir>
  <alias><family>monospace</family><prefer><family>DejaVu Sans Mono</family></prefer></alias>
</fontconfig>
CONFIG
        # libpulse looks for its private directory at an absolute path.
        libraries=$(printf '%s:' "$prefix"/{usr/,}lib/*-linux-*{,/pulseaudio})$prefix/usr/lib
        launch=(env "LD_LIBRARY_PATH=$libraries" "FONTCONFIG_FILE=$prefix/fonts.conf")
        launch+=("$prefix/usr/lib/chromium/chromium")
    fi
    printf '#!/usr/bin/env bash\nexec %s"$@"\n' "$(printf '%q ' "${launch[@]}")" >"$launcher"
    chmod +x "$launcher"
}

# need_conda NAME PACKAGE...: programs that Debian lacks, in $TOOLS/NAME/bin.
need_conda() {
    local prefix=$TOOLS/$1
    shift
    [[ -e $prefix/.installed && $(<"$prefix/.installed") == "$*" ]] && return
    have micromamba || die "put micromamba on PATH and rerun, to install $*"
    say "installing $prefix"
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@"
    echo "$*" >"$prefix/.installed"
}

# $TOOLS/llama/bin/llama-server, and a small chat model for it at $TOOLS/llama-model/model.gguf.
need_llama() {
    local prefix=$TOOLS/llama-model builder=$REPO/tests/providers/build_model.py
    need_conda llama 'llama.cpp=9222=cpu*'
    cmp -s "$builder" "$prefix/build_model.py" && return
    need_venv python-gguf "$REPO/tests/providers/requirements-model.txt"
    say "installing $prefix"
    rm -rf "$prefix"
    mkdir -p "$prefix"
    HF_HUB_DISABLE_PROGRESS_BARS=1 HF_HUB_DISABLE_TELEMETRY=1 \
        "$TOOLS/python-gguf/bin/python" "$builder" "$prefix/model.gguf"
    # Copied last, so that an interrupted install is redone.
    cp "$builder" "$prefix/build_model.py"
}

# Helm, and an API server to install into. No node joins it.
need_kubernetes() { need_conda kubernetes kubernetes-helm=4 kubernetes-server=1.34 etcd; }

# Compose, which resolves its file without a container engine, and the file's load balancer.
need_compose() { need_conda compose docker-compose nginx; }

# $TOOLS/nginx/bin/nginx, the proxy in front of the console and the benchmark's yardstick.
need_nginx() { install_package "$TOOLS/nginx" nginx nginx usr/sbin/nginx; }

# promtool and prometheus in $TOOLS/prometheus/bin, from PATH or else Debian: conda-forge has no promtool.
need_prometheus() {
    local prefix=$TOOLS/prometheus
    "$prefix/bin/promtool" --version &>/dev/null && return
    rm -rf "$prefix"
    if have promtool && have prometheus; then
        wrap_programs "$prefix" "$(command -v prometheus)" "$(command -v promtool)"
    else
        have apt-get || die "put prometheus and promtool on PATH and rerun"
        say "installing $prefix"
        unpack_debs "$prefix" prometheus
        wrap_programs "$prefix" "$prefix"/usr/bin/{prometheus,promtool}
    fi
}

# $TOOLS/redis/bin/redis-server.
need_redis() { install_package "$TOOLS/redis" redis-server redis-server 'usr/bin/redis-*'; }

# A library that gives a process a hosts file of its own.
need_nss_wrapper() { need_conda nss-wrapper nss_wrapper; }

# $TOOLS/squid/bin/squid, a company's proxy, from Debian: conda-forge has none.
need_squid() {
    local prefix=$TOOLS/squid
    "$prefix/bin/squid" --version &>/dev/null && return
    have apt-get || die "link squid to $prefix/bin/squid and rerun"
    say "installing $prefix"
    rm -rf "$prefix"
    unpack_debs "$prefix" squid
    wrap_programs "$prefix" "$prefix/usr/sbin/squid"
}

# Transaction mode needs PgBouncer 1.21, the first that tracks prepared statements.
is_pgbouncer_21() { [[ $("$1" --version 2>/dev/null) =~ ^PgBouncer\ 1\.(2[1-9]|[3-9][0-9]) ]]; }

# $TOOLS/pgbouncer/bin/pgbouncer, from PATH or else Debian 13: Debian 12's is too old, and conda-forge has none.
need_pgbouncer() {
    local prefix=$TOOLS/pgbouncer launcher=$TOOLS/pgbouncer/bin/pgbouncer launch loader
    is_pgbouncer_21 "$launcher" && return
    rm -rf "$prefix"
    mkdir -p "$prefix/bin"
    if is_pgbouncer_21 pgbouncer; then
        launch=("$(command -v pgbouncer)")
    else
        have apt-get || die "put PgBouncer 1.21 or later on PATH and rerun"
        say "installing $prefix"
        DEBIAN_SUITE=trixie unpack_debs "$prefix" pgbouncer
        # It needs the C library that it came with, and so that library's loader.
        loader=$(compgen -G "$prefix/usr/lib/*-linux-*/ld-linux*")
        launch=("$loader" --library-path "${loader%/*}" "$prefix/usr/sbin/pgbouncer")
    fi
    printf '#!/usr/bin/env bash\nexec %s"$@"\n' "$(printf '%q ' "${launch[@]}")" >"$launcher"
    chmod +x "$launcher"
}

# $TOOLS/faketime/libfaketime.so, a library that gives a process a wrong clock.
need_faketime() {
    local prefix=$TOOLS/faketime
    [[ -e $prefix/libfaketime.so ]] && return
    have apt-get || die "link libfaketimeMT.so.1 to $prefix/libfaketime.so and rerun"
    say "installing $prefix"
    rm -rf "$prefix"
    unpack_debs "$prefix" libfaketime
    ln -s "$prefix"/usr/lib/*/faketime/libfaketimeMT.so.1 "$prefix/libfaketime.so"
}

# Exports DATEFUDGE_LIBRARY, a library that shifts a process's clock. Unlike libfaketime, it suits Postgres.
need_datefudge() {
    local prefix=$TOOLS/datefudge
    export DATEFUDGE_LIBRARY=$prefix/datefudge.so
    [[ -e $DATEFUDGE_LIBRARY ]] && return
    have apt-get || die "link datefudge.so to $DATEFUDGE_LIBRARY and rerun"
    say "installing $prefix"
    rm -rf "$prefix"
    unpack_debs "$prefix" datefudge
    ln -s "$prefix"/usr/lib/*/datefudge/datefudge.so "$DATEFUDGE_LIBRARY"
}

# need_release debug|optimised: exports ARRESTOR_RELEASED_BIN, a build of the released commit, unless it is set.
need_release() {
    local home=$REPO/target/released/$RELEASED_COMMIT name=arrestor profile=dev output=debug
    export ARRESTOR_RELEASED_BIN
    [[ -z ${ARRESTOR_RELEASED_BIN:-} ]] || return 0
    [[ $1 == debug ]] || name=arrestor-optimised profile=release output=release
    ARRESTOR_RELEASED_BIN=$home/$name
    [[ -x $ARRESTOR_RELEASED_BIN ]] && return

    local tree=$home/$1-tree
    git -C "$REPO" cat-file -e "$RELEASED_COMMIT^{commit}" ||
        die "this clone lacks the released commit; run \`git fetch --unshallow\`, or set ARRESTOR_RELEASED_BIN"
    say "building the release in $tree"
    mkdir -p "$tree"
    git -C "$REPO" archive "$RELEASED_COMMIT" | tar -x -C "$tree"
    # A target directory of its own keeps this build from replacing the present one.
    (cd "$tree" && cargo build --profile "$profile" --locked --no-default-features --target-dir target)
    # Moved last, so that an interrupted build is resumed.
    mv "$tree/target/$output/arrestor" "$ARRESTOR_RELEASED_BIN"
    rm -rf "$tree"
}
