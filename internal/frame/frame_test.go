package frame

import (
	"bytes"
	"compress/flate"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestValuesComeBackFromTheirFrames(t *testing.T) {
	noise := make([]byte, 5000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for _, plain := range [][]byte{{}, {0}, noise, make([]byte, MaxPlainBytes), make([]byte, MaxPlainBytes+1)} {
		packed := Pack(plain)
		require.LessOrEqual(t, len(packed), bodyAt+len(plain))
		unpacked, err := Unpack(packed)
		require.NoError(t, err)
		require.Equal(t, plain, unpacked)
	}
	require.Less(t, len(Pack(make([]byte, MaxPlainBytes))), MaxPlainBytes/100)
}

func TestEveryFlippedBitAndEveryCutIsDamage(t *testing.T) {
	packed := Pack(bytes.Repeat([]byte("value"), 100))
	for i := 1; i < len(packed); i++ {
		flipped := slices.Clone(packed)
		flipped[i] ^= 1
		for _, damaged := range [][]byte{flipped, packed[:i]} {
			_, err := Unpack(damaged)
			require.ErrorIs(t, err, ErrDamaged)
		}
	}
}

func TestIntactFrameInflatesOnlyToItsStatedLength(t *testing.T) {
	body := func(stated, actual int, extra string) []byte {
		out := bytes.NewBuffer(binary.AppendUvarint(nil, uint64(stated)))
		deflater, err := flate.NewWriter(out, flate.BestSpeed)
		require.NoError(t, err)
		_, err = deflater.Write(make([]byte, actual))
		require.NoError(t, err)
		require.NoError(t, deflater.Close())
		return append(out.Bytes(), extra...)
	}
	for _, bad := range [][]byte{nil, body(10, 10*MaxPlainBytes, ""), body(10*MaxPlainBytes, 10*MaxPlainBytes, ""), body(11, 10, ""), body(10, 10, "more")} {
		_, err := Unpack(assemble(deflated, bad))
		require.ErrorIs(t, err, errMalformed)
	}
	_, err := Unpack(assemble(2, nil))
	require.ErrorIs(t, err, errUnknown)
}
