#!/bin/bash
# Usage: stand-in.sh FOLDER IMAGE
# Copies the repository to FOLDER with its crates vendored, and makes IMAGE from this Debian
# machine's own files: its Rust toolchain, a C compiler, PHP and Redis.
set -euo pipefail
folder=$1 image=$2
cd "$(dirname "$0")/../.."

tar -c --exclude=./target --exclude=./.git --exclude=./fuzz . | tar -x -C "$folder"
chmod -R a+rX "$folder"
mkdir -p "$folder/.cargo"
(cd "$folder" && cargo vendor --locked vendor >.cargo/config.toml)

wanted=(base-files dash coreutils gcc libc6-dev php-cli redis-server)
toolchain=$(rustc --print sysroot)
{
  apt-cache depends --recurse --installed --no-recommends --no-suggests --no-conflicts --no-breaks \
    --no-replaces --no-enhances "${wanted[@]}" | grep '^[a-z]' | sort -u |
    { xargs dpkg-query --listfiles 2>/dev/null || true; } | grep -Ev '^/(\.|dev|proc|sys)$|^/usr/share/(doc|man|locale)|^[^/]' |
    sed -E 's,^/(bin|sbin|lib|lib64)/,/usr/\1/,'
  find /etc/alternatives /etc/php /etc/ssl/certs/ca-certificates.crt /usr/bin/cc /usr/bin/php /usr/bin/sh /tmp -maxdepth 4 -not -path '/tmp/*'
  find "$toolchain/bin" "$toolchain/lib"
} | sort -u | tar -c --no-recursion --ignore-failed-read --warning=no-failed-read -T - 2>/dev/null |
  docker import --change "ENV PATH=$toolchain/bin:/usr/bin" - "$image"
