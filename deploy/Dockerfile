# An image with kube-apiserver and spannerstore. From the repository's root:
#
#   docker build -f deploy/Dockerfile --build-arg VERSION=$(git describe --always) -t spannerstore .

ARG GO_IMAGE=golang:1.26

FROM ${GO_IMAGE} AS build
WORKDIR /src
COPY . .
ARG VERSION=unknown
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    make build VERSION="$VERSION"
# The server keeps a unix socket in /tmp, and verifies Spanner's certificate.
RUN install -d -m 1777 /image/tmp && \
    install -D -t /image/usr/local/bin bin/kube-apiserver bin/spannerstore && \
    install -D -m 644 -t /image/etc/ssl/certs /etc/ssl/certs/ca-certificates.crt && \
    install -m 644 -t /image LICENSE

# Like upstream's image it runs as root, which alone can read kubeadm's keys.
FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin
CMD ["kube-apiserver"]
