# shellcheck shell=bash
# The start of each contrib/build-* command, whose one optional argument is where the package goes.

umask 022
# shellcheck source=contrib/lib/setup.sh
. "$LANEWAY_SOURCE/contrib/lib/setup.sh"

if [[ $# -gt 1 || ${1-} == -* ]]; then
    die "usage: [FOLDER]"
fi
output=$(realpath -m "${1-$LANEWAY_WORK}")
version=$(sed -n 's/^AC_INIT(\[Laneway\], \[\([^]]*\)\].*/\1/p' "$LANEWAY_SOURCE/configure.ac")
mkdir -p "$output"

# release_tarball: makes it, and prints its path
release_tarball() {
    configure_in "$LANEWAY_WORK/dist" && make_in "$LANEWAY_WORK/dist" dist &&
        echo "$LANEWAY_WORK/dist/laneway-$version.tar.gz"
}
