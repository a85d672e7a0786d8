// Package pemfile reads a PEM file whole, or not at all.
//
// Go's decoder silently passes over a block that it cannot read. A bundle would
// then lose an authority, and a list of revoked certificates would let some back in.
package pemfile

import (
	"bytes"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"regexp"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// errNotPEM is for a file in which no block begins or ends.
var errNotPEM = errors.New("it is not in PEM, which has a line that starts with -----BEGIN")

var (
	carriageReturn = regexp.MustCompile(`\r\n?`)
	// Joining files leaves a byte order mark in the middle, or no newline after a block.
	blockEnd = regexp.MustCompile(`-----END [^-\n]+-----`)
	margin   = regexp.MustCompile(`(?m)^[ \t\x{feff}]+`)
	// Every certificate in DER has some of these.
	binaryByte = regexp.MustCompile(`[\x01-\x08]`)
)

// decode returns every block in a file's content. Text around the blocks is ignored.
func decode(content []byte) ([]*pem.Block, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err != nil {
		return nil, err
	}
	text = carriageReturn.ReplaceAll(text, []byte("\n"))
	text = blockEnd.ReplaceAll(text, []byte("$0\n"))
	text = margin.ReplaceAll(text, nil)
	blocks := readableBlocks(text)
	switch count := countBlocks(content); {
	case count == 0:
		return nil, errNotPEM
	case len(blocks) != count:
		return nil, fmt.Errorf("only %d of its %d blocks are whole; look for one that is cut short, edited or in another encoding", len(blocks), count)
	case binaryByte.Match(text):
		return nil, errors.New("it has binary data beside its PEM; convert that part with openssl x509 -inform DER")
	}
	return blocks, nil
}

func readableBlocks(text []byte) (blocks []*pem.Block) {
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	return blocks
}

// countBlocks includes those that have lost one end, and those in UTF-16.
func countBlocks(content []byte) int {
	content = bytes.ReplaceAll(content, []byte{0}, nil)
	return max(bytes.Count(content, []byte("-----BEGIN")), bytes.Count(content, []byte("-----END")))
}

func read(path string) ([]*pem.Block, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	blocks, err := decode(content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return blocks, nil
}

// CheckTidy is for a file that another library will read. It fails if Go's decoder alone would lose a block.
func CheckTidy(path string) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if readable, count := len(readableBlocks(content)), countBlocks(content); readable != count {
		return fmt.Errorf("%s: only %d of its %d blocks can be read; save it as UTF-8 with no byte order mark, "+
			"with each -----BEGIN and -----END at the start of a line", path, readable, count)
	}
	return nil
}
