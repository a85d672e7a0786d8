package etcdsource

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/pause"
)

// While etcd has an alarm of the kind CORRUPT, every member refuses every write, also after a restart, and no
// lease expires. Reads and watches go on. The alarm NOSPACE would not do, as it allows deletes.
//
// An alarm carries a member's ID, and etcd takes any number for that. So each of ours has a number of its own,
// and lifting it lifts no other.

const (
	// alarmTimeout is short, so that a call which has gone to a silent member is soon made on the next.
	alarmTimeout  = time.Second
	alarmAttempts = 10
	alarmPause    = 200 * time.Millisecond
)

// CheckClosable refuses a source that has no alarms.
func (r *Reader) CheckClosable() error {
	switch {
	case r.isKine():
		return errors.New("the source is kine, which cannot be closed to writes")
	case r.isOurs:
		return errors.New("the source is a replica of `spannerstore serve`, which cannot be closed to writes")
	default:
		return nil
	}
}

// IsClosed reports whether an error is etcd's refusal of a write because of such an alarm. The write has had no effect.
func IsClosed(err error) bool { return errors.Is(rpctypes.Error(err), rpctypes.ErrCorrupt) }

// Alarms returns the numbers of the alarms that keep etcd closed.
func (r *Reader) Alarms(ctx context.Context) (numbers []uint64, err error) {
	response, err := r.alarm(ctx, etcdserverpb.AlarmRequest_GET, 0)
	for _, alarm := range response.GetAlarms() {
		if alarm.Alarm == etcdserverpb.AlarmType_CORRUPT {
			numbers = append(numbers, alarm.MemberID)
		}
	}
	return numbers, err
}

// RaiseAlarm closes etcd to writes. After an error it may be closed too, or become so later.
func (r *Reader) RaiseAlarm(ctx context.Context, number uint64) error {
	_, err := r.alarm(ctx, etcdserverpb.AlarmRequest_ACTIVATE, number)
	return err
}

// LiftAlarm undoes RaiseAlarm.
func (r *Reader) LiftAlarm(ctx context.Context, number uint64) error {
	_, err := r.alarm(ctx, etcdserverpb.AlarmRequest_DEACTIVATE, number)
	return err
}

// CheckMayLiftAlarms refuses credentials with which a closed etcd could not be opened again. It lifts an alarm that does not exist.
func (r *Reader) CheckMayLiftAlarms(ctx context.Context) error {
	if err := r.LiftAlarm(ctx, rand.Uint64()); err != nil {
		return fmt.Errorf("testing the right to open etcd again after a cutover: %w; if etcd has users, a cutover and its replicas each need one with the role root", err)
	}
	return nil
}

// alarm outlasts the election of a new leader. Each action is safe to repeat.
func (r *Reader) alarm(ctx context.Context, action etcdserverpb.AlarmRequest_AlarmAction, number uint64) (*etcdserverpb.AlarmResponse, error) {
	request := &etcdserverpb.AlarmRequest{Action: action, MemberID: number, Alarm: etcdserverpb.AlarmType_CORRUPT}
	for attempt := 1; ; attempt++ {
		limited, cancel := context.WithTimeout(ctx, alarmTimeout)
		response, err := etcdserverpb.NewMaintenanceClient(r.Connection()).Alarm(limited, request)
		cancel()
		if err == nil {
			return response, nil
		}
		mayPass := status.Code(err) == codes.Unavailable || status.Code(err) == codes.DeadlineExceeded || errors.Is(err, context.DeadlineExceeded)
		if !mayPass || attempt == alarmAttempts || !pause.For(ctx, alarmPause) {
			return nil, fmt.Errorf("the call %s on etcd's alarms failed: %s", action, status.Convert(err).Message())
		}
	}
}
