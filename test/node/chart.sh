# The Helm chart, with a tenant's stock apiserver on it.

tenants=projects/acme/instances/prod/databases/tenants

helm() { on 1 bin/stock/helm/bin/helm "$@"; }

# as_tenant PATH [CURL ARGUMENT...] calls the tenant's apiserver. Nothing is tried again.
as_tenant() {
	on 1 curl -fsSk --max-time 30 -H 'Authorization: Bearer test' -H 'Content-Type: application/json' "https://127.0.0.1:7443$1" "${@:2}"
}

install_chart() {
	on 1 spannerstore init --database $tenants
	on 1 deploy/certificates /run/pki server spannerstore.default.svc
	kubectl create secret generic spannerstore-tls \
		--from-file tls.crt=/run/pki/server.crt --from-file tls.key=/run/pki/server.key --from-file /run/pki/revoked.crl
	kubectl create configmap spannerstore-clients --from-file /run/pki/ca.crt
	for node in 1 2; do on $node install -d -o 65532 /var/exports; done
	helm install spannerstore deploy/chart --wait --timeout 2m --set database=$tenants,image=spannerstore:latest,tls.revocationList=true \
		--set tls.clientCAConfigMap=spannerstore-clients \
		--set cpu=50m,memory=1Gi,env.SPANNER_EMULATOR_HOST=$SPANNER_EMULATOR_HOST --set exports.schedule=@yearly,exports.volume.hostPath.path=/var/exports
	echo "$(kubectl get service spannerstore -o 'jsonpath={.spec.clusterIP}') spannerstore.default.svc" | on 1 tee -a /etc/hosts
}

start_tenant() {
	on 1 spannerstore tenant add blue --own-keys --quota 8Gi --database $tenants
	on 1 deploy/certificates /run/pki client blue
	on 1 tee /run/tokens <<<test,admin,1,system:masters >/dev/null
	on 1 "$PROGRAMS/1.34.3/bin/kube-apiserver" --etcd-servers=https://spannerstore.default.svc:2379 \
		--etcd-cafile=/run/pki/ca.crt --etcd-certfile=/run/pki/blue.crt --etcd-keyfile=/run/pki/blue.key \
		--bind-address=127.0.0.1 --secure-port=7443 --advertise-address=192.0.2.1 --cert-dir=/run/tenant --token-auth-file=/run/tokens \
		--service-account-issuer=tenant --service-account-{,signing-}key-file=/etc/kubernetes/pki/sa.key >"$LOGS/tenant.log" 2>&1 &
	tenant=$!
	eventually 120 as_tenant /readyz
}

# keep_writing creates ConfigMaps until /run/upgraded exists, and then prints how many. It fails with the first that does.
keep_writing() {
	local count=0
	until [ -e /run/upgraded ]; do
		as_tenant '/api/v1/namespaces/default/configmaps?attempt=[1-50]' --fail-early -d '{"metadata": {"generateName": "write-"}}' >/dev/null
		count=$((count + 50))
	done
	echo $count
}

replica_pods() { kubectl get pods -l app.kubernetes.io/component=replica -o name; }

host_a_tenant() {
	step "The chart serves a tenant"
	install_chart
	start_tenant

	step "helm upgrade, while the tenant writes"
	local old writer
	mapfile -t old < <(replica_pods)
	keep_writing >/run/written &
	writer=$!
	helm upgrade spannerstore deploy/chart --wait --reuse-values --set 'extraArgs={--default-quota=1Gi}'
	kubectl wait --for delete --timeout 2m "${old[@]}"
	touch /run/upgraded
	wait $writer
	echo "$(</run/written) writes succeeded, and none failed."
	as_tenant /api/v1/namespaces/default/configmaps >/run/listed
	expect "$(</run/written)" grep -c '"name": "write-' /run/listed

	step "A scheduled export"
	kubectl create job now --from cronjob/spannerstore
	kubectl wait job/now --for condition=Complete --timeout 2m
	local node
	node=$(kubectl get pods -l job-name=now -o 'jsonpath={.items[0].spec.nodeName}')
	on "${node#node}" spannerstore init --database "$tenants-copy"
	on "${node#node}" sh -c 'spannerstore verify /var/exports/* && spannerstore import --each-tenant /var/exports/* --database "$0"' "$tenants-copy"
	on 1 spannerstore ls configmaps -n default --tenant blue --database "$tenants-copy" >/run/listed
	expect "$(</run/written)" grep -c /write- /run/listed

	pkill -KILL --full 'kube-apiserver .*--secure-port=7443'
	wait $tenant || true
	helm uninstall spannerstore
}
