//go:build !kubernetes1.38

package e2e

const kubeVersion, kubeMinor = "v1.37.3", "37"

var emulatedMinors = []string{"34", "35", "36"}
