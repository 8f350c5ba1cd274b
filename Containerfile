# The same contents as `cargo xtask image` makes: the binary, its libraries and CA roots.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package breaker-agent
RUN install -D target/release/breaker-agent /image/usr/bin/breaker-agent \
 && ldd target/release/breaker-agent | grep -o '/[^ ]*' \
    | xargs cp --parents --dereference --target-directory /image /etc/ssl/certs/ca-certificates.crt

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/breaker-agent"]
CMD ["run"]
