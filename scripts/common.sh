# shellcheck shell=bash
# What the scripts in this folder and .ci/run share. Source it; do not run it.

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build
# shellcheck disable=SC2034  # The scripts that source this one use it.
test_venv=$(realpath --canonicalize-missing "${EXPERTD_VENV:-$root/build-tools/python}")
newest_venv=$test_venv-newest
vllm_venv=$test_venv-vllm
debian13=$root/build-tools/debian13

build_packages=(ccache cmake g++ libabsl-dev libcli11-dev libfabric-dev libgrpc++-dev libibverbs-dev
  libprotobuf-dev libspdlog-dev libssl-dev libtomlplusplus-dev libzstd-dev ninja-build pkg-config
  prometheus-cpp-dev protobuf-compiler protobuf-compiler-grpc)
# shellcheck disable=SC2034  # The scripts that source this one use it.
test_packages=("${build_packages[@]}" libgmock-dev libgtest-dev python3 python3-grpcio
  python3-protobuf spin busybox-static ibverbs-providers iproute2 openssl qemu-system-x86 xz-utils)
# shellcheck disable=SC2034  # The scripts that source this one use it.
deploy_packages=(bubblewrap dpkg-dev file git iproute2 libcap2-bin openssl python3-pytest
  python3-yaml systemd)

# With these, build folders side by side share every object whose preprocessed source is the same.
# The compilers are named because pip would choose other names for them than CMake does.
export CC=${CC:-gcc} CXX=${CXX:-g++}
if command -v ccache >/dev/null || command -v apt-get >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$root
  # The first four are for precompiled headers. Python, which builds the wheel, sets a locale.
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_ctime,include_file_mtime,locale
fi

# The oldest toolkit that can build for sm_100.
readonly min_cuda=12.8

note() {
  echo "expertd: $*" >&2
}

die() {
  note "$@"
  exit 1
}

# Installs those of the named packages that are missing. Where there is no apt, it only names them.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    note "this is not Debian or Ubuntu, so the equivalents of these must be installed: $*"
    return
  fi
  local package missing=() sudo=()
  for package; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "ask an administrator to run: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  note "installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq >&2 || note "some package lists could not be updated"
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# usage: provide_venv FOLDER REQUIREMENTS_FILE [PIP_OPTION...]
provide_venv() {
  cmp -s "$2" "$1/requirements.txt" && return
  install_packages python3-venv
  note "installing $(basename "$2") into $1"
  /usr/bin/python3 -m venv "$1"
  "$1/bin/pip" install --quiet --requirement "$2" "${@:3}"
  cp "$2" "$1/requirements.txt"
}

# Few of its modules are ever imported, so compiling them all would cost more than it saves.
provide_newest_torch() {
  provide_venv "$newest_venv" "$root/scripts/newest-torch-requirements.txt" --no-compile
}

# An environment with vLLM, which also sees all that the tests' environment has: PyTorch and the wheel.
provide_vllm() {
  local site=(-c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  [[ -d $vllm_venv ]] || /usr/bin/python3 -m venv "$vllm_venv"
  "$test_venv/bin/python" "${site[@]}" >"$("$vllm_venv/bin/python" "${site[@]}")/tests.pth"
  provide_venv "$vllm_venv" "$root/scripts/vllm-requirements.txt" --no-compile --no-warn-conflicts
  "$vllm_venv/bin/pip" install --quiet --no-compile --no-deps vllm==0.36.0
}

# usage: provide_conda FOLDER CONDA_PACKAGE...
provide_conda() {
  local folder=$1
  shift
  cmp -s <(echo "$*") "$folder/packages.txt" && return
  command -v micromamba >/dev/null || die "install micromamba, to fetch $* from conda-forge"
  note "installing $* into $folder"
  rm -rf "$folder"
  micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >&2
  echo "$*" >"$folder/packages.txt"
}

# usage: provide_programs "PROGRAM..." CONDA_PACKAGE...
# For programs that Debian lacks. Unless all are on the PATH, they come from conda-forge.
provide_programs() {
  local programs
  read -ra programs <<<"$1"
  shift
  local folder=$root/build-tools/${programs[0]}
  PATH=$PATH:$folder/bin
  type "${programs[@]}" &>/dev/null || provide_conda "$folder" "$@"
}

provide_deploy_programs() {
  provide_programs helm kubernetes-helm
  provide_programs "kube-apiserver kubectl etcd" "kubernetes-server>=1.34" kubernetes-client etcd
  # Debian 12 has promtool only in the package of Prometheus, whose installation starts a server.
  local folder=$root/build-tools/prometheus
  PATH=$PATH:$folder/usr/bin
  command -v promtool >/dev/null && return
  mkdir -p "$folder"
  (cd "$folder" && apt-get download -qq prometheus && dpkg-deb --extract ./*.deb .)
  command -v promtool >/dev/null || die "install promtool"
}

# Unpacks what the wheel's library is linked from on Debian 13, without installing it. The packages
# come from the mirror that this machine's Debian uses.
provide_debian13() {
  [[ -d $debian13 ]] && return
  local apt=$debian13-apt release mirror
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  # shellcheck disable=SC2016  # apt expands it.
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" \
    'Component: main' | grep '/debian/$' | tail -n 1) || die "this needs a machine with Debian"
  rm -rf "$apt" && mkdir -p "$apt"/{lists,archives,tree} && touch "$apt/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" \
    >"$apt/sources.list"
  local options=(-qq -o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "Dir::State=$apt" -o "Dir::State::Status=$apt/status" -o "Dir::Cache=$apt"
    -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3)
  apt-get "${options[@]}" update --error-on=any
  apt-get "${options[@]}" install --download-only --no-install-recommends libc6-dev libgrpc++-dev \
    libprotobuf-dev libssl-dev libzstd-dev protobuf-compiler-grpc
  printf '%s\n' "$apt"/archives/*.deb | xargs -d '\n' -I {} dpkg-deb --extract {} "$apt/tree"
  ln -s usr/lib usr/lib64 "$apt/tree"
  mv "$apt/tree" "$debian13"
  rm -rf "$apt"
}

# usage: release_of NVCC
release_of() {
  "$1" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p'
}

# Prints the path of an nvcc that is new enough, or fails.
find_nvcc() {
  local nvcc version
  for nvcc in "${CUDACXX:-}" "$(command -v nvcc)" /usr/local/cuda/bin/nvcc; do
    [[ -x $nvcc ]] || continue
    version=$(release_of "$nvcc")
    if printf '%s\n' "$min_cuda" "$version" | sort --check=quiet --version-sort; then
      echo "$nvcc"
      return
    fi
    note "ignoring $nvcc: it is CUDA $version, and the kernels need $min_cuda"
  done
  return 1
}

# Takes the compiler of CUDA 13 from NVIDIA's wheels, and names it in CUDACXX.
provide_cuda13() {
  local toolkit=$root/build-tools/cuda/nvidia/cu13
  if [[ ! -e $toolkit/lib64 ]]; then
    install_packages python3-pip
    /usr/bin/python3 -m pip install --quiet --upgrade --target "$root/build-tools/cuda" \
      --requirement "$root/.ci/cuda-requirements.txt" >&2
    # The wheels lack two links that CMake and nvcc look for.
    ln -sf libcudart.so.13 "$toolkit/lib/libcudart.so"
    ln -s lib "$toolkit/lib64"
  fi
  export CUDACXX=$toolkit/bin/nvcc
}

# The same for CUDA 12, from conda-forge, since NVIDIA's wheels of that release lack nvcc.
provide_cuda12() {
  local folder=$root/build-tools/cuda12
  provide_conda "$folder" "cuda-version=$min_cuda" cuda-nvcc-impl cuda-nvtx-dev
  export CUDACXX=$folder/bin/nvcc
}

# Lets CMake find the release of NCCL that provide_cuda13 installs, as NVIDIA builds it for CUDA 12.
provide_cuda12_nccl() {
  local folder=$root/build-tools/cuda12-nccl
  export CMAKE_INCLUDE_PATH=$folder/nvidia/nccl/include
  [[ -d $CMAKE_INCLUDE_PATH ]] && return
  install_packages python3-pip
  /usr/bin/python3 -m pip install --quiet --no-deps --target "$folder" \
    "$(sed -n 's/nccl-cu13/nccl-cu12/p' "$root/.ci/cuda-requirements.txt")" >&2
}

provide_nvcc() {
  find_nvcc >/dev/null || provide_cuda13
}

# usage: configure FOLDER [CMAKE_OPTION...]
configure() {
  local folder=$1 generator=()
  shift
  [[ -f $folder/CMakeCache.txt ]] || generator=(-G Ninja)
  cmake -S "$root" -B "$folder" "${generator[@]}" --log-level=WARNING "$@" >&2
}

# Prints the nvcc to build with, or nothing for a build without the CUDA backend.
choose_nvcc() {
  local wanted=${EXPERTD_CUDA:-}
  case ${wanted^^} in
    ON | 1 | TRUE | YES)
      find_nvcc || die "EXPERTD_CUDA is on, but there is no nvcc $min_cuda or later: name one in CUDACXX"
      ;;
    OFF | 0 | FALSE | NO) ;;
    "") find_nvcc || note "building without the CUDA backend: there is no nvcc $min_cuda or later" ;;
    *) die "EXPERTD_CUDA is \"$wanted\"; it must be ON, OFF or unset" ;;
  esac
}

# usage: configure_build [CMAKE_OPTION...]
configure_build() {
  local nvcc
  nvcc=$(choose_nvcc)
  if [[ $nvcc ]]; then
    configure "$build" -DEXPERTD_CUDA=ON -DCMAKE_CUDA_COMPILER="$nvcc" "$@"
  else
    configure "$build" -DEXPERTD_CUDA=OFF "$@"
  fi
}

# usage: compile FOLDER [TARGET...]
compile() {
  local folder=$1
  shift
  cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${@:-all}" >&2
}

# usage: build_programs [CMAKE_OPTION...]
# A new build/ leaves out the tests, whose packages may be missing.
build_programs() {
  [[ -f $build/CMakeCache.txt ]] || set -- -DEXPERTD_TESTS=OFF "$@"
  configure_build "$@"
  compile "$build" expertd expertctl
}

# usage: with_fixed_addresses COMMAND [ARGUMENT...]
# The sanitizers of GCC 12 and Clang 14 cannot place their shadow memory under newer kernels' address
# randomisation. Some containers forbid turning that off.
with_fixed_addresses() {
  local prefix=(setarch "$(uname -m)" --addr-no-randomize)
  "${prefix[@]}" true 2>/dev/null || prefix=()
  "${prefix[@]}" "$@"
}
