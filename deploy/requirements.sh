# Runs in the `requirements` service. It installs the experiment's requirements.txt into the volume at
# /packages, as an environment that lies over the image's.
set -eu
image=$(echo /opt/fedtide/lib/python*/site-packages)

# What was installed for another file or another image must not stay behind.
wanted=$({ ls "$image"; [ ! -e requirements.txt ] || cat requirements.txt; } | sha256sum)
if [ ! -e /packages/installed ] || [ "$wanted" != "$(cat /packages/installed)" ]; then
  find /packages -mindepth 1 -delete
fi
[ -e requirements.txt ] || exit 0

/opt/fedtide/bin/python -m venv --without-pip /packages
echo "$image" >"/packages${image#/opt/fedtide}/image.pth"
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# A package such as torchvision must match the image's torch, and so comes from the same index.
/packages/bin/python -m pip install --quiet --requirement requirements.txt \
  --constraint /opt/fedtide/constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"}
if ! /packages/bin/python -m pip check; then
  echo "Error: requirements.txt conflicts with what Fedtide needs. Loosen the versions named above." >&2
  exit 2
fi
echo "$wanted" >/packages/installed
