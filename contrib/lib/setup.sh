# shellcheck shell=bash
# Installs packages and builds the tree, for the commands in contrib. Needs LANEWAY_SOURCE.

# Where the builds go.
: "${LANEWAY_WORK:=$LANEWAY_SOURCE/build}"
export LANEWAY_WORK

# shellcheck disable=SC2034 # for the scripts that source this file
build_packages=(gcc g++ make autoconf automake libtool libc6-dev libibverbs-dev iproute2)

say() {
    echo "== $*"
}

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# quietly LOG COMMAND...: shows the end of the log only if COMMAND fails
quietly() {
    local log=$1
    shift
    mkdir -p "${log%/*}"
    if ! "$@" >"$log" 2>&1 </dev/null; then
        tail -n 40 "$log" >&2
        echo "failed: $* (log: $log)" >&2
        return 1
    fi
}

# install_packages NAME...: asks for root only if one is missing
install_packages() {
    local name missing=() as_root=()
    if ! command -v apt-get >/dev/null; then
        say "no apt-get here: assuming that the equivalents of these are installed: $*"
        return 0
    fi
    for name in "$@"; do
        if [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) != installed* ]]; then
            missing+=("$name")
        fi
    done
    if [[ ${#missing[@]} -eq 0 ]]; then
        return 0
    fi
    say "installing ${missing[*]}"
    if [[ $EUID -ne 0 ]]; then
        sudo true || die "needs sudo, or have root run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    # One unreachable third-party source fails the update but need not stop the installation.
    quietly "$LANEWAY_WORK/apt-update.log" "${as_root[@]}" apt-get update || true
    quietly "$LANEWAY_WORK/apt-install.log" "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}"
}

# configure_in FOLDER OPTION...: does nothing if FOLDER is configured that way already
configure_in() {
    local folder=$1 wanted="${*:2} ${LANEWAY_CONFIGURE-}" extra
    shift
    if [[ ! -x $LANEWAY_SOURCE/configure ]]; then
        quietly "$LANEWAY_WORK/autogen.log" "$LANEWAY_SOURCE/autogen.sh" || return
    fi
    if [[ -f $folder/Makefile && $(cat "$folder/options" 2>/dev/null) == "$wanted" ]]; then
        return 0
    fi
    read -ra extra <<<"${LANEWAY_CONFIGURE-}"
    rm -rf "$folder"
    quietly "$folder/configure.log" env -C "$folder" "$LANEWAY_SOURCE/configure" \
        --enable-precompiled-header "$@" "${extra[@]}" && echo "$wanted" >"$folder/options"
}

# make_in FOLDER TARGET...
#
# "all" and "install" start a second make, which would race with any other target named with them.
make_in() {
    quietly "$1/make.log" make -C "$1" -j "${LANEWAY_JOBS:-$(nproc)}" "${@:2}"
}

# release_build: prints the folder of a build with the default options. Two callers may overlap.
release_build() {
    local folder=$LANEWAY_WORK/release
    mkdir -p "$LANEWAY_WORK"
    (
        flock 9 && configure_in "$folder" --prefix="$LANEWAY_WORK/install" && make_in "$folder" all
    ) 9>"$folder.lock" && echo "$folder"
}

# conda_prefix NAME PACKAGE...: prints the path of a cached prefix that has those packages
conda_prefix() {
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/laneway/$1
    shift
    if [[ $(cat "$prefix/laneway-packages" 2>/dev/null) != "$*" ]]; then
        say "installing $* from conda-forge" >&2
        rm -rf "$prefix"
        quietly "$prefix.log" micromamba create -y -p "$prefix" --override-channels \
            -c conda-forge "$@" || return
        echo "$*" >"$prefix/laneway-packages"
    fi
    echo "$prefix"
}
