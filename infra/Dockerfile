# Build it from the repository's root: docker build --file infra/Dockerfile --tag siltlog .
FROM rust:1.95-slim-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    CARGO_PROFILE_RELEASE_STRIP=symbols cargo install --locked --path . --root /installed

# The image needs the basic system tools, because the Helm chart runs `sleep` in it as each node's preStop hook.
FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /installed/bin/siltlog /usr/local/bin/
COPY LICENSE /usr/share/doc/siltlog/
RUN install --directory --owner 65532 --group 65532 /var/lib/siltlog /var/cache/siltlog
USER 65532:65532
ENV HOME=/var/lib/siltlog XDG_CACHE_HOME=/var/cache
# The default store is in this directory, and must outlive the container.
VOLUME /var/lib/siltlog
WORKDIR /var/lib/siltlog
EXPOSE 8080 9092 9099
ENTRYPOINT ["siltlog"]
CMD ["--help"]
