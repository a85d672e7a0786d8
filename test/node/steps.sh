# The steps that the scenarios share. What the manual tells a user to type stands here as it does there.

step() { printf '\n== %s (at %d s)\n' "$1" $SECONDS; }

kubectl() { on 1 kubectl "$@"; }

# expect WANTED COMMAND... compares a command's output.
expect() {
	local got
	got=$("${@:2}")
	[ "$got" = "$1" ] || { echo "wanted '$1', got '$got', from: ${*:2}" >&2 && return 1; }
}

# kubeadm_on NODE ARGUMENT... ignores the checks that no test node can pass. The cluster has no DNS.
kubeadm_on() {
	on "$1" kubeadm "${@:2}" --ignore-preflight-errors SystemVerification,ContainerRuntimeVersion,NumCPU,CoreDNSUnsupportedPlugins,CoreDNSMigration >>"$LOGS/node$1-kubeadm.log" 2>&1 ||
		{ tail -n 20 "$LOGS/node$1-kubeadm.log" >&2 && return 1; }
}

# install_kubernetes NODE VERSION PROGRAM... With kubeadm come its images.
install_kubernetes() {
	[ "$3" != kubeadm ] || load_images "$1" "$PROGRAMS"/images/*"v$2.tar"
	for program in "${@:3}"; do
		on "$1" ln -sf "$PROGRAMS/$2/bin/$program" /usr/local/bin
	done
}

boot_both() {
	for node in 1 2; do
		boot $node
		install_kubernetes $node "$1" kubeadm kubelet kubectl
	done
	eventually 30 on 1 spannerstore init
}

# install_replicas copies the files of the endpoint to both nodes, and starts nothing.
install_replicas() {
	deploy/certificates /run/pki server spannerstore-1.example.com spannerstore-2.example.com
	deploy/certificates /run/pki client apiserver
	for node in 1 2; do
		on $node mkdir -p /etc/spannerstore/client /etc/kubernetes
		tar -C /run/pki -c ca.crt server.crt server.key | on $node tar -x -C /etc/spannerstore
		tar -C /run/pki -c ca.crt apiserver.crt apiserver.key | on $node tar -x -C /etc/spannerstore/client
		sed "s|projects/PROJECT.*|$SPANNERSTORE_DATABASE|" deploy/systemd/environment | on $node tee /etc/spannerstore/environment >/dev/null
		on $node cp deploy/systemd/spannerstore.service /etc/systemd/system
		on $node cp -rT deploy/kubeadm/endpoint-patches /etc/kubernetes/patches
	done
}

# configure VERSION merges one of deploy/kubeadm's files, from standard input, with what the test nodes need.
configure() {
	{
		sed -e '/^kubernetesVersion:/d' -e "/^kind: ClusterConfiguration/a kubernetesVersion: v$1" -e '/^kind: ClusterConfiguration/r test/node/cluster.yaml'
		cat test/node/components.yaml
	} | on 1 tee /etc/kubeadm.yaml >/dev/null
}

init() {
	step "kubeadm init"
	kubeadm_on 1 init --config /etc/kubeadm.yaml --upload-certs
}

# join [FLAG...]
join() {
	step "A second control-plane node joins"
	local key command
	key=$(on 1 kubeadm init phase upload-certs --upload-certs --config /etc/kubeadm.yaml | tail -n 1)
	read -ra command <<<"$(on 1 kubeadm token create --print-join-command)"
	kubeadm_on 2 "${command[@]:1}" --control-plane --certificate-key "$key" --patches /etc/kubernetes/patches "$@"
	kubectl wait node --all --for condition=Ready --timeout 2m
}

run_pods() {
	step "Pods, their logs and a Service"
	kubectl taint node --all node-role.kubernetes.io/control-plane-
	kubectl create deployment "$1" --image busybox:test --replicas 2 -- busybox sh -c 'echo served >/tmp/index.html; echo started; exec busybox httpd -f -h /tmp'
	kubectl expose deployment "$1" --port 80
	check_pods "$1"
}

check_pods() {
	eventually 180 kubectl rollout status deployment "$1" --timeout 10s
	eventually 60 expect started kubectl logs "deployment/$1"
	eventually 60 expect served on 1 curl -fsS --max-time 2 "$(kubectl get service "$1" -o 'jsonpath={.spec.clusterIP}')"
}

# of_apiservers JSONPATH prints a field of each.
of_apiservers() { kubectl -n kube-system get pods -l component=kube-apiserver -o "jsonpath={.items[*]$1}"; }

outage() {
	step "Spanner is silent for two minutes"
	local before resumed
	before=$(pgrep --exact kube-apiserver)
	kill -STOP $emulator
	sleep 120
	kill -CONT $emulator
	resumed=$SECONDS
	eventually 60 kubectl scale deployment web --replicas 3 --request-timeout 3s
	echo "A write succeeded after $((SECONDS - resumed)) s."
	eventually 180 expect 3 kubectl get deployment web -o 'jsonpath={.status.readyReplicas}'
	echo "The controllers had acted on it after $((SECONDS - resumed)) s."
	expect "$before" pgrep --exact kube-apiserver
}

# upgrade VERSION
upgrade() {
	step "kubeadm upgrade to v$1"
	eventually 120 expect 'True True' of_apiservers '.status.conditions[?(@.type=="Ready")].status'
	for node in 1 2; do install_kubernetes $node "$1" kubeadm; done
	kubeadm_on 1 upgrade apply "v$1" --patches /etc/kubernetes/patches --yes
	kubeadm_on 2 upgrade node --patches /etc/kubernetes/patches
	for node in 1 2; do
		install_kubernetes $node "$1" kubelet kubectl
		on $node systemctl restart kubelet
	done
	on 1 sed -i "s/^kubernetesVersion:.*/kubernetesVersion: v$1/" /etc/kubeadm.yaml
	kubectl scale deployment web --replicas 4
	check_pods web
	expect '/livez?exclude=etcd /livez?exclude=etcd' of_apiservers '.spec.containers[0].livenessProbe.httpGet.path'
}

reset() {
	step "kubeadm reset"
	for node in 2 1; do kubeadm_on $node reset --force --skip-phases remove-etcd-member; done
	on 1 spannerstore drop --prefix /registry --yes
	on 1 spannerstore open --prefix /registry --yes
	init
	expect '' kubectl get deployments -o name
	expect node/node1 kubectl get nodes -o name
	run_pods again
}
