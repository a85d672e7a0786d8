package stored

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"sigs.k8s.io/yaml"
)

// Any client of the store chooses the bytes of its keys and values, and a terminal
// obeys control characters. So whatever is printed goes through a function in this file.

// Printable quotes a key or a name that would otherwise pass for another, break its line or drive the terminal.
func Printable(name string) string {
	hidden := func(r rune) bool {
		return r == ' ' || !strconv.IsPrint(r) || unicode.In(r, unicode.Other_Default_Ignorable_Code_Point, unicode.Variation_Selector)
	}
	if !utf8.ValidString(name) || strings.ContainsFunc(name, hidden) {
		return strconv.QuoteToASCII(name)
	}
	return name
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// ShellWord quotes text if a shell would not take it as one word, or a terminal would not show it.
func ShellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	escaped := escape(text)
	if escaped == text && !strings.Contains(text, "'") {
		return "'" + text + "'"
	}
	return "$'" + strings.ReplaceAll(escaped, "'", `\'`) + "'"
}

// Escaped returns text with an escape sequence of Go for each character that would drive a terminal. Lines and tabs stay.
func Escaped(text string) string {
	var escaped strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if invalid := r == utf8.RuneError && size == 1; invalid || drivesTerminal(r) {
			escaped.WriteString(escape(text[:size]))
		} else {
			escaped.WriteString(text[:size])
		}
		text = text[size:]
	}
	return escaped.String()
}

// OneLine is Escaped for a sentence, in which a line break can only have come from stored text.
func OneLine(sentence string) string { return strings.ReplaceAll(Escaped(sentence), "\n", `\n`) }

// MarshalJSON is json.Marshal, and also escapes the control characters that JSON allows in a string.
func MarshalJSON[Value any](value Value) ([]byte, error) {
	encoded, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	escaped := make([]byte, 0, len(encoded))
	for _, r := range string(encoded) {
		if drivesTerminal(r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, r)
		} else {
			escaped = utf8.AppendRune(escaped, r)
		}
	}
	return escaped, nil
}

// MarshalYAML is yaml.Marshal, which by itself refuses some control characters and turns one into a space.
func MarshalYAML(fields map[string]any) ([]byte, error) {
	encoded, err := MarshalJSON(fields)
	if err != nil {
		return nil, err
	}
	return yaml.JSONToYAML(encoded)
}

func drivesTerminal(r rune) bool {
	return r != '\n' && r != '\t' && unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

func escape(text string) string {
	quoted := strconv.QuoteToASCII(text)
	return quoted[1 : len(quoted)-1]
}
