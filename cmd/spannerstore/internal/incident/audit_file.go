package incident

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"github.com/dustin/go-humanize/english"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// mostEventBytes is far above an event with a whole request and its response. A longer line is passed over.
const mostEventBytes = 64 << 20

var (
	arrayStart  = regexp.MustCompile(`^\s*\[\s*[{\]]`)
	errTooLarge = errors.New("an event is too large")
)

// ReadFiles adds the files that match some patterns. It writes to notes what it left out
// and what period the rest covers, since a missing user looks the same whatever the cause.
func (l *AuditLog) ReadFiles(ctx context.Context, patterns []string, notes io.Writer) error {
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern) // What is no pattern, or matches nothing, is taken for a name.
		if len(paths) == 0 {
			paths = []string{pattern}
		}
		for _, path := range paths {
			switch found, err := l.readFile(ctx, path); {
			case ctx.Err() != nil:
				return ctx.Err()
			case err != nil:
				return fmt.Errorf("cannot read the audit log %s: %w", stored.Printable(path), err)
			case isDirectory(path):
				fmt.Fprintf(notes, "Warning: %s is a directory. For its files, give a quoted pattern that ends in /*.\n", stored.Printable(path))
			case found.Whole == 0 && found.Damaged > 0:
				fmt.Fprintf(notes, "Warning: %s has no whole audit event. Give files that kube-apiserver wrote with --audit-log-format=json, or JSON from Cloud Logging.\n", stored.Printable(path))
			case found.Whole == 0:
				fmt.Fprintf(notes, "Warning: %s is empty.\n", stored.Printable(path))
			case found.Damaged > 0:
				fmt.Fprintf(notes, "Left out of %s: %s, cut off or not an audit event.\n", stored.Printable(path), english.Plural(found.Damaged, "line", ""))
			}
		}
	}
	if l.last.Before(l.since) {
		fmt.Fprintln(notes, "The audit log has no event in this period. Give the files of every apiserver, rotated ones too.")
	} else {
		fmt.Fprintf(notes, "The audit log covers %s to %s.\n", l.first.UTC().Format(time.RFC3339), l.last.UTC().Format(time.RFC3339))
	}
	return nil
}

func isDirectory(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func (l *AuditLog) readFile(ctx context.Context, path string) (Events, error) {
	file, err := os.Open(path)
	if err != nil {
		return Events{}, err
	}
	defer file.Close()
	// Closing the file ends the reading.
	stop := context.AfterFunc(ctx, func() { _ = file.Close() })
	defer stop()
	return l.Read(file), nil
}

// Events counts those of a file. Damaged are the lines that are something else, such as the last of a file that was cut off.
type Events struct{ Whole, Damaged int }

func (e *Events) count(whole bool) {
	if whole {
		e.Whole++
	} else {
		e.Damaged++
	}
}

// Read adds a file with one JSON event a line, or with an array of them. It may be gzipped. It reads as far as it can.
func (l *AuditLog) Read(file io.Reader) (found Events) {
	const bufferBytes = 256 << 10
	buffered := bufio.NewReaderSize(file, bufferBytes)
	file = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" { // The error comes again below.
		var err error
		if file, err = gzip.NewReader(buffered); err != nil {
			return Events{Damaged: 1}
		}
	}
	text := bufio.NewReaderSize(zerosAsLineBreaks{transform.NewReader(file, unicode.BOMOverride(transform.Nop))}, bufferBytes)
	if start, _ := text.Peek(bufferBytes); arrayStart.Match(start) {
		text = bufio.NewReaderSize(io.MultiReader(l.readArray(text, &found), text), bufferBytes)
	}
	for {
		line, err := readLine(text)
		if len(bytes.TrimSpace(line)) > 0 {
			found.count(l.addJSON(line))
		}
		switch {
		case err == nil:
		case errors.Is(err, errTooLarge):
			found.Damaged++
		case errors.Is(err, io.EOF):
			return found
		default:
			found.Damaged = max(found.Damaged, 1)
			return found
		}
	}
}

// readArray reads the arrays that a file starts with, and returns what it has read past them.
func (l *AuditLog) readArray(text io.Reader, found *Events) io.Reader {
	limited := &io.LimitedReader{R: text, N: mostEventBytes}
	decoder := json.NewDecoder(limited)
	for decoder.More() {
		if start, _ := decoder.Token(); start != json.Delim('[') {
			break
		}
		for ; decoder.More(); limited.N = mostEventBytes {
			var event json.RawMessage
			if decoder.Decode(&event) != nil {
				return decoder.Buffered()
			}
			found.count(l.addJSON(event))
		}
		if _, err := decoder.Token(); err != nil {
			found.Damaged++
		}
	}
	return decoder.Buffered()
}

// readLine keeps no more of a line than an event can have. bufio.Scanner could not go on after a longer one.
func readLine(text *bufio.Reader) (line []byte, _ error) {
	for {
		part, err := text.ReadSlice('\n')
		if len(line) <= mostEventBytes {
			line = append(line, part...)
		}
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
		case len(line) > mostEventBytes:
			return nil, errTooLarge
		default:
			return line, err
		}
	}
}

// zerosAsLineBreaks shortens the hole that logrotate's copytruncate, or a crash, leaves in a file.
type zerosAsLineBreaks struct{ from io.Reader }

func (z zerosAsLineBreaks) Read(into []byte) (int, error) {
	size, err := z.from.Read(into)
	kept := into[:0]
	for rest := into[:size]; len(rest) > 0; {
		text, after, found := bytes.Cut(rest, []byte{0})
		rest = bytes.TrimLeft(after, "\x00")
		kept = append(kept, text...)
		if found {
			kept = append(kept, '\n')
		}
	}
	return len(kept), err
}
