// Package maintain makes the commits that no client asks for: the origin, pulses,
// compactions and resets, the deletion of expired objects, and the mending of
// external writes. Every server does all of it, and none is in charge.
package maintain
