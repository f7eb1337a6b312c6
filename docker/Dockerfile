# From the repository's root:  docker build -f docker/Dockerfile -t penstock .
ARG RUST_IMAGE=rust:1.95-bookworm

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
# Naming the target keeps the flag away from build scripts and macros, which cannot be static.
RUN target="$(rustc --print host-tuple)" \
 && RUSTFLAGS="-C target-feature=+crt-static" cargo build --release --locked --target "$target" \
 && mkdir -p /image/etc/penstock /image/etc/ssl/certs /image/var/lib/penstock \
 && cp "target/$target/release/penstock" /image/ \
 && cp /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ \
 && chown 65532:65532 /image/var/lib/penstock

FROM scratch
COPY --from=build /image/ /
USER 65532:65532
# A file mounted as /etc/penstock/penstock.toml is found with no flag.
WORKDIR /etc/penstock
ENV PATH=/ STATE_DIRECTORY=/var/lib/penstock
VOLUME /var/lib/penstock
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s CMD ["/penstock", "health"]
ENTRYPOINT ["/penstock"]
