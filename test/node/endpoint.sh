# A stock cluster on two replicas of the endpoint, which then hosts a tenant through the Helm chart.

source test/node/chart.sh

boot_both 1.33.4

step "The replicas start, as services of the machines"
deploy/certificates /run/pki server spannerstore-1.example.com spannerstore-2.example.com
deploy/certificates /run/pki client apiserver
for node in 1 2; do
	on $node mkdir -p /etc/spannerstore/client /etc/kubernetes
	tar -C /run/pki -c ca.crt server.crt server.key | on $node tar -x -C /etc/spannerstore
	tar -C /run/pki -c ca.crt apiserver.crt apiserver.key | on $node tar -x -C /etc/spannerstore/client
	sed "s|projects/PROJECT.*|$SPANNERSTORE_DATABASE|" deploy/systemd/environment | on $node tee /etc/spannerstore/environment >/dev/null
	on $node cp deploy/systemd/spannerstore.service /etc/systemd/system
	on $node cp -r deploy/kubeadm/endpoint-patches /etc/kubernetes/patches
	on $node systemctl enable --now spannerstore
	eventually 30 on $node curl -fsS 127.0.0.1:2381/readyz
done

configure 1.33.4 <deploy/kubeadm/external-etcd.yaml
init
join
run_pods web
outage
upgrade 1.34.3
eventually 60 expect 'v1.34.3 v1.34.3' kubectl get nodes -o 'jsonpath={.items[*].status.nodeInfo.kubeletVersion}'
host_a_tenant
reset
