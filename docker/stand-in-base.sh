#!/bin/sh
# Make the image localhost/stand-in from Debian's packages, for BASE_IMAGE where no image registry can be reached.
set -eu
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
debootstrap --variant=minbase bookworm "$root"
rm -rf "$root"/var/cache/apt/archives/*.deb
chmod 755 "$root"
container=$(buildah from scratch)
buildah add "$container" "$root" /
buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
buildah commit --rm --format docker "$container" localhost/stand-in
