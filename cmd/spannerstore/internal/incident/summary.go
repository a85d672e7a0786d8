package incident

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	helm = "helm"
	// autoManagedLabel marks the APIService that an apiserver keeps for each group of custom resources.
	autoManagedLabel = "kube-aggregator.kubernetes.io/automanaged"
	// commandPause is the longest pause between the writes of one command.
	commandPause = 2 * time.Second
	// helmTimeout is how long Helm waits for a release by default.
	helmTimeout = 5 * time.Minute
	// reactionTime is the longest that controllers take to react to a change, and deletionTime to react with a deletion.
	reactionTime = time.Minute
	deletionTime = 10 * time.Second
)

// Summary folds a history into actions. Its memory grows with the number of objects that people's actions reached.
type Summary struct {
	// Actions are in the order in which they began.
	Actions []*Action
	// Routine counts the selected changes that follow from no action: Events, Leases, statuses and the like.
	Routine int
	// Selects picks the changes that the user asked about. The others serve to explain them.
	Selects func(Change) bool

	// latest has the last action of each series.
	latest map[series]*Action
	// traces has what last happened to each object, by its UID and by its location.
	traces map[subject]trace
}

// series is what the changes of one action share.
type series struct {
	author    Author
	namespace string
	release   stored.Release
	restore   revision.Revision
}

// subject names an object in one of two ways.
type subject struct {
	uid types.UID
	at  stored.Location
}

// Cause is a change that a person or a tool made.
type Cause struct {
	Key      string
	Revision revision.Revision
	Verb     Verb
	Manager  string
	// Action is the number of the action that it is a part of.
	Action int
}

func causeIn(c Change, author Author, action int) Cause {
	return Cause{c.Key(), c.Revision, c.Verb(), author.Manager, action}
}

// origin is what a change follows from. It is zero if the cluster acted by itself.
type origin struct {
	action *Action
	cause  Cause
}

// trace is an object's last change.
type trace struct {
	origin
	deleted bool
	time    time.Time
}

// NewSummary returns an empty summary.
func NewSummary() *Summary {
	return &Summary{Selects: func(Change) bool { return true }, latest: map[series]*Action{}, traces: map[subject]trace{}}
}

// Add takes the next change, and returns its cause. That is the change itself if a person or a tool made it, and zero if it is routine.
func (s *Summary) Add(c Change, author Author) Cause {
	var from origin
	if !c.Resource.IsBookkeeping() || c.Verb() == Edited || c.Restore != 0 {
		from = s.fold(c, author)
		s.remember(c, author, from)
	}
	switch {
	case !s.Selects(c):
	case from.action == nil:
		s.Routine++
	default:
		from.action.selected = true
	}
	return from.cause
}

func (s *Summary) fold(c Change, author Author) origin {
	from, follows := s.originOf(c, author)
	if !follows {
		action := s.actionOf(c, author)
		action.addDirect(c, author)
		return origin{action, causeIn(c, author, action.Number)}
	}
	if from.action != nil {
		from.action.addConsequence(c)
	}
	return from
}

func (s *Summary) remember(c Change, author Author, from origin) {
	at := subject{at: c.Location}
	if c.Verb() == Created {
		delete(s.traces, at)
	}
	// A routine change is kept only to explain later deletions, and these cause none.
	if from.action == nil && (author.status || c.Verb() == Created || c.Resource == stored.Pods) {
		return
	}
	mark := trace{from, c.Verb() == Deleted, c.time()}
	if author.status {
		mark.time = s.traces[at].time
	}
	s.traces[at] = mark
	if uid := c.object().Meta().UID; uid != "" {
		s.traces[subject{uid: uid}] = mark
	}
}

// originOf reports whether a change follows from something else.
func (s *Summary) originOf(c Change, author Author) (origin, bool) {
	if c.Verb() == Edited || c.Restore != 0 {
		return origin{}, false
	}
	self := s.traces[subject{at: c.Location}]
	if c.Verb() == Deleted && c.Before.Terminating() {
		return self.origin, true
	}
	var recent *trace
	for _, parent := range parentsOf(c) {
		switch mark, found := s.traces[parent]; {
		case !found:
		case mark.deleted && c.Verb() == Deleted:
			return mark.origin, true
		case parent.at.Resource.ContainsObjects() && !mark.deleted && c.Verb() != Created:
			// A change to a namespace or a definition does not change the objects that are in it.
		case c.time().Sub(mark.time) < reactionTime && (recent == nil || mark.time.After(recent.time)):
			recent = &mark
		}
	}
	if !byController(c, author, recent) {
		return origin{}, false
	}
	if self.action != nil && c.time().Sub(self.time) < reactionTime && (recent == nil || recent.time.Before(self.time)) {
		return self.origin, true
	}
	if recent == nil {
		return origin{}, true
	}
	return recent.origin, true
}

// byController tells a controller's work from a person's. recent is what has just happened to a parent, if anything.
func byController(c Change, author Author, recent *trace) bool {
	object := c.object()
	controller := metav1.GetControllerOfNoCopy(object.Meta())
	switch {
	case author.isCluster(), author.Manager != "" && object.IsManagedByItsController(author.Manager):
		return true
	case author.User != "" || author.Manager != "":
		// Any other controller is known by acting on an object just after its owner has changed.
		return controller != nil && recent != nil && !strings.HasPrefix(author.Manager, "kubectl")
	case c.Verb() == Created:
		return object.MadeByController()
	case c.Verb() == Changed:
		// The removal of a field and the scheduler's binding leave no manager.
		return c.keepsWhatPeopleSet() || c.Resource == stored.Pods && c.Before.Text("spec", "nodeName") != object.Text("spec", "nodeName")
	case object.Meta().Labels[autoManagedLabel] != "":
		return true
	case c.Resource == stored.Jobs:
		// Finished Jobs are cleared away by their CronJob, or after their time to live.
		return object.Text("status", "completionTime") != "" && (controller != nil || fieldOf(object, "spec", "ttlSecondsAfterFinished") != nil)
	default:
		return controller != nil && recent != nil && c.time().Sub(recent.time) < deletionTime
	}
}

// parentsOf returns the objects whose change can make a controller change c's.
func parentsOf(c Change) (parents []subject) {
	for _, container := range c.NamespaceAndDefinition() {
		parents = append(parents, subject{at: container})
	}
	object := c.object()
	for _, owner := range slices.Concat(c.Before.Meta().OwnerReferences, c.After.Meta().OwnerReferences) {
		parents = append(parents, subject{uid: owner.UID})
	}
	switch {
	case c.Resource == stored.Endpoints:
		parents = append(parents, subject{at: stored.Location{Resource: stored.Services, Namespace: c.Namespace, Name: c.Name}})
	case c.Resource == stored.Volumes && (c.Verb() != Deleted || object.Text("spec", "persistentVolumeReclaimPolicy") == string(corev1.PersistentVolumeReclaimDelete)):
		parents = append(parents, subject{uid: types.UID(object.Text("spec", "claimRef", "uid"))})
	case c.Resource == stored.Claims && c.Verb() == Changed:
		parents = append(parents, subject{at: setThatGivesUp(c)})
	case c.Resource == stored.Secrets:
		parents = append(parents, subject{uid: types.UID(object.Meta().Annotations[corev1.ServiceAccountUIDKey])})
	}
	return parents
}

// setThatGivesUp returns the StatefulSet whose Pod a change makes the owner of a claim, so that the two go together. It is zero for any other change.
func setThatGivesUp(c Change) stored.Location {
	for _, owner := range c.After.Meta().OwnerReferences {
		if ordinal := strings.LastIndex(owner.Name, "-"); c.Resource == stored.Claims && owner.Kind == "Pod" && ordinal > 0 {
			return stored.Location{Resource: stored.StatefulSets, Namespace: c.Namespace, Name: owner.Name[:ordinal]}
		}
	}
	return stored.Location{}
}

// actionOf returns the action that a change continues, or else a new one.
func (s *Summary) actionOf(c Change, author Author) *Action {
	key := series{author: author, namespace: c.Namespace}
	if c.Restore != 0 {
		key = series{restore: c.Restore}
		if action := s.latest[key]; action != nil {
			return action
		}
		return s.begin(key, c, author)
	}
	if replacing := s.replacedBy(c, author); replacing != nil {
		s.latest[key] = replacing
		return replacing
	}
	release, revision := c.HelmRecord()
	if revision == 0 && (author.Manager == helm || author.Manager == "") {
		release = c.object().HelmRelease()
	}
	// A change to a release's object is Helm's only while a run of Helm, which writes its record first, is going on.
	if ofHelm := s.latest[series{release: release}]; release.Name != "" && author.Manager != ownName && (revision > 0 || ofHelm.continuedBy(c)) {
		key = series{release: release}
	}
	action := s.latest[key]
	if !action.continuedBy(c) || c.Resource.ContainsObjects() && c.Verb() == Deleted && key.release.Name == "" {
		return s.begin(key, c, author)
	}
	return action
}

func (s *Summary) begin(key series, c Change, author Author) *Action {
	if earlier := s.latest[key]; earlier != nil && key.release.Name != "" {
		earlier.superseded = true
	}
	action := &Action{Number: len(s.Actions) + 1, First: c.Revision, Author: author, release: key.release, objects: map[stored.Location]*effect{}}
	s.Actions = append(s.Actions, action)
	s.latest[key] = action
	return action
}

// replacedBy returns the action that has just deleted what a change creates again, as `kubectl replace --force` does, or nil.
func (s *Summary) replacedBy(c Change, author Author) *Action {
	gone := s.traces[subject{at: c.Location}]
	pause := commandPause
	if author.Manager == "kubectl-replace" {
		// It polls until the object is gone.
		pause = deletionTime
	}
	if c.Verb() != Created || !gone.deleted || gone.cause.Key != c.Key() || c.time().Sub(gone.time) >= pause {
		return nil
	}
	if by := gone.action.Author; by.User != author.User || by.Manager == ownName || author.Manager == helm || gone.action.release.Name != "" {
		return nil
	}
	return gone.action
}
