apiVersion: v2
name: spannerstore
description: Replicas of etcd's protocol on Cloud Spanner, for control planes that another cluster hosts
type: application
version: 0.2.0
kubeVersion: ">= 1.30.0-0"
