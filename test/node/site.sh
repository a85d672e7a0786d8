# The machines and their network. This shell is the first process of the site, so all else ends with it.

mount -t tmpfs site /run
mkdir /run/cgroup /run/home
mount -t cgroup2 cgroup2 /run/cgroup

ip link set lo up
ip link add switch type bridge
ip address add 192.0.2.254/24 dev switch
ip link set switch up

unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
export HOME=/run/home TMPDIR=/run PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin KUBECONFIG=/etc/kubernetes/admin.conf
export SPANNER_EMULATOR_HOST=192.0.2.254:9010 SPANNERSTORE_DATABASE=projects/acme/instances/prod/databases/cluster

"$EMULATOR" --host_port=$SPANNER_EMULATOR_HOST >"$LOGS/emulator.log" 2>&1 &
emulator=$!

declare -A first_process

# on NODE COMMAND... runs a command on a node, in the checkout.
on() (
	echo "$BASHPID" >"/run/cgroup/node$1/cgroup.procs"
	exec nsenter --target "${first_process[$1]}" --all env --chdir "$CHECKOUT" "${@:2}"
)

# eventually SECONDS COMMAND... waits for a command to succeed.
eventually() {
	local deadline=$((SECONDS + $1))
	until "${@:2}" >/run/attempt 2>&1; do
		if ((SECONDS > deadline)); then
			echo "no success within $1 s: ${*:2}" >&2
			cat /run/attempt >&2
			return 1
		fi
		sleep 1
	done
}

# load_images NODE ARCHIVE... stands for pulling them.
load_images() {
	for image in "${@:2}"; do
		on "$1" ctr --namespace k8s.io images import "$image" >/dev/null
	done
}

# boot NODE starts a machine with containerd, and with nothing of Kubernetes.
boot() {
	mkdir "/run/cgroup/node$1"
	(
		echo "$BASHPID" >"/run/cgroup/node$1/cgroup.procs"
		exec unshare --net --mount --pid --uts --ipc --cgroup --fork --mount-proc --propagation private "$CHECKOUT/test/node/machine" "$1"
	) >"$LOGS/node$1-containerd.log" 2>&1 &
	local parent=$!
	eventually 30 grep -q 'containerd successfully booted' "$LOGS/node$1-containerd.log"
	first_process[$1]=$(pgrep --parent $parent)
	ip link add "node$1" master switch up type veth peer name eth0 netns "${first_process[$1]}"
	ip route add "10.244.$1.0/24" via "192.0.2.$1"
	on "$1" ip -batch - <<-END
		link set lo up
		address add 192.0.2.$1/24 dev eth0
		link set eth0 up
		route add default via 192.0.2.254
		route add 10.244.$((3 - $1)).0/24 via 192.0.2.$((3 - $1))
	END
	load_images "$1" "$PROGRAMS"/images/{pause,busybox}* "$PROGRAMS/spannerstore-image.tar"
	on "$1" install -t /usr/local/bin bin/spannerstore
}
