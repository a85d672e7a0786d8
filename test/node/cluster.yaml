controlPlaneEndpoint: 192.0.2.1:6443
networking: {podSubnet: 10.244.0.0/16}
dns: {disabled: true}
