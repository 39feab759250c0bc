# For rattler-build; contrib/build-conda runs it on the release tarball.
#
# conda has no way for one package to stand in for another, so this one has the name and the API
# version of the one that it replaces. The build string tells them apart.
context:
  laneway_version: ${{ env.get("LANEWAY_VERSION") }}

package:
  name: ucx
  version: 1.22.0

source:
  path: ${{ env.get("LANEWAY_TARBALL") }}

build:
  string: laneway_${{ laneway_version }}
  script:
    - ./configure --prefix="$PREFIX" --with-verbs --without-gtest
    - make -j"$CPU_COUNT" install
    - rm "$PREFIX"/lib/libuc?.a

requirements:
  build:
    - gcc_${{ target_platform }} 12.*
    - sysroot_${{ target_platform }} 2.28.*
    - make
  host:
    - rdma-core

about:
  summary: Laneway, an independent implementation of UCX's UCP API
  license: BSD-3-Clause
  license_file: LICENSE
