package incident

import (
	"encoding/json"
	"net/http"
	"strings"

	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// cloudEntry is an entry of Cloud Logging. It has an apiserver's event, as a logging agent sent it, or what GKE makes of one.
type cloudEntry struct {
	JSONPayload  *auditEvent
	TextPayload  string
	ProtoPayload *cloudRequest
	// Timestamp stays unparsed, as other log shippers add a field of that name in forms of their own.
	Timestamp json.RawMessage
}

type cloudRequest struct {
	// MethodName ends in the verb. ResourceName is like a request's path, such as core/v1/namespaces/shop/pods/web/status.
	ServiceName, MethodName, ResourceName string
	AuthenticationInfo                    struct{ PrincipalEmail string }
	RequestMetadata                       struct{ CallerSuppliedUserAgent string }
	// Status has a code of gRPC.
	Status struct{ Code int }
}

// asEvent returns one with no stage for an entry of any other service.
func (e cloudEntry) asEvent() (event auditEvent) {
	r := e.ProtoPayload
	path := strings.Split(r.ResourceName, "/")
	if r.ServiceName != "k8s.io" && !strings.HasPrefix(r.MethodName, "io.k8s.") || len(path) < 3 {
		return event
	}
	if json.Unmarshal(e.Timestamp, &event.StageTimestamp) != nil {
		return event
	}
	event.Stage, event.RequestReceivedTimestamp = auditv1.StageResponseComplete, event.StageTimestamp
	event.Verb = r.MethodName[strings.LastIndex(r.MethodName, ".")+1:]
	event.User.Username, event.UserAgent = r.AuthenticationInfo.PrincipalEmail, r.RequestMetadata.CallerSuppliedUserAgent
	if r.Status.Code == 0 {
		event.ResponseStatus.Code = http.StatusOK
	}
	event.ObjectRef = &auditv1.ObjectReference{APIGroup: path[0]}
	path = path[2:]
	if len(path) > 2 && path[0] == stored.Namespaces.Name && path[2] != "status" && path[2] != "finalize" {
		event.ObjectRef.Namespace, path = path[1], path[2:]
	}
	path = append(path, "", "")
	event.ObjectRef.Resource, event.ObjectRef.Name, event.ObjectRef.Subresource = path[0], path[1], path[2]
	return event
}
