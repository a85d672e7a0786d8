package etcdapi

import (
	"context"
	"slices"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

// auth is etcd's Auth API as a view of the tenants, for managers such as Kamaji. A tenant
// is a user, and a role of the same name that may read and write the tenant's prefix.
// The role exists once it has been granted, and nothing else is stored.
type auth struct {
	pb.UnimplementedAuthServer
	*Server
}

var errOtherRole = unimplemented("a role other than a tenant's own, which has the name of its user and may read and write /NAME/")

func isUser(r engine.Record) bool { return r.Tenant && r.IsCluster() && r.Grant != engine.Removed }

func isRole(r engine.Record) bool { return isUser(r) && r.Grant == engine.Granted }

// find returns a tenant that is wanted, or else missing.
func (a *auth) find(ctx context.Context, name string, wanted func(engine.Record) bool, missing error) (*engine.Inspection, error) {
	if engine.CheckTenantName(name) != nil {
		return nil, missing
	}
	found, err := a.engine.InspectTenant(ctx, name)
	if err == nil && !wanted(found.Record()) {
		return nil, missing
	}
	return found, err
}

func (a *auth) user(ctx context.Context, name string) (*engine.Inspection, error) {
	return a.find(ctx, name, isUser, refusal{rpctypes.ErrGRPCUserNotFound})
}

func (a *auth) role(ctx context.Context, name string) (*engine.Inspection, error) {
	return a.find(ctx, name, isRole, refusal{rpctypes.ErrGRPCRoleNotFound})
}

func (a *auth) names(ctx context.Context, wanted func(engine.Record) bool) (names []string, err error) {
	tenants, err := a.engine.Tenants(ctx)
	for _, t := range tenants {
		if wanted(t.Record) {
			names = append(names, t.TenantName())
		}
	}
	return names, err
}

func (a *auth) AuthStatus(ctx context.Context, _ *pb.AuthStatusRequest) (*pb.AuthStatusResponse, error) {
	// Kamaji takes the answer for a check of the store.
	_, err := a.engine.ReadRevisions(ctx)
	return &pb.AuthStatusResponse{Header: a.lastHeader(), Enabled: true, AuthRevision: 1}, err
}

// UserAdd adds a tenant that reaches nothing yet.
func (a *auth) UserAdd(ctx context.Context, request *pb.AuthUserAddRequest) (*pb.AuthUserAddResponse, error) {
	if !request.Options.GetNoPassword() {
		return nil, unimplemented("a user with a password")
	}
	if err := engine.CheckTenantName(request.Name); err != nil {
		return nil, refuse(codes.InvalidArgument, err.Error())
	}
	if slices.Contains(a.options.AdminNames, request.Name) {
		return nil, refuse(codes.InvalidArgument, request.Name+" is an administrator's name, whose certificate reaches every tenant; give the tenant another")
	}
	found, err := a.find(ctx, request.Name, func(r engine.Record) bool { return !isUser(r) }, refusal{rpctypes.ErrGRPCUserAlreadyExist})
	if err == nil {
		err = found.SetGrant(ctx, engine.Ungranted)
	}
	return &pb.AuthUserAddResponse{Header: a.lastHeader()}, err
}

func (a *auth) UserGet(ctx context.Context, request *pb.AuthUserGetRequest) (*pb.AuthUserGetResponse, error) {
	found, err := a.user(ctx, request.Name)
	response := &pb.AuthUserGetResponse{Header: a.lastHeader()}
	if err == nil && isRole(found.Record()) {
		response.Roles = []string{request.Name}
	}
	return response, err
}

func (a *auth) UserList(ctx context.Context, _ *pb.AuthUserListRequest) (*pb.AuthUserListResponse, error) {
	users, err := a.names(ctx, isUser)
	return &pb.AuthUserListResponse{Header: a.lastHeader(), Users: users}, err
}

// UserGrantRole lets a tenant in, as far as an operator allows.
func (a *auth) UserGrantRole(ctx context.Context, request *pb.AuthUserGrantRoleRequest) (*pb.AuthUserGrantRoleResponse, error) {
	if request.User != request.Role {
		return nil, errOtherRole
	}
	found, err := a.user(ctx, request.User)
	if err == nil && !isRole(found.Record()) {
		err = found.SetGrant(ctx, engine.Granted)
	}
	return &pb.AuthUserGrantRoleResponse{Header: a.lastHeader()}, err
}

// UserDelete deletes no key, as on etcd.
func (a *auth) UserDelete(ctx context.Context, request *pb.AuthUserDeleteRequest) (*pb.AuthUserDeleteResponse, error) {
	found, err := a.user(ctx, request.Name)
	if err == nil {
		err = found.SetGrant(ctx, engine.Removed)
	}
	return &pb.AuthUserDeleteResponse{Header: a.lastHeader()}, err
}

func (a *auth) RoleAdd(ctx context.Context, request *pb.AuthRoleAddRequest) (*pb.AuthRoleAddResponse, error) {
	found, err := a.find(ctx, request.Name, isUser, errOtherRole)
	if err == nil && isRole(found.Record()) {
		err = refusal{rpctypes.ErrGRPCRoleAlreadyExist}
	}
	return &pb.AuthRoleAddResponse{Header: a.lastHeader()}, err
}

func permissionOf(name string) *authpb.Permission {
	keys := table.Prefix(table.TenantPrefix(name))
	return &authpb.Permission{PermType: authpb.Permission_READWRITE, Key: []byte(keys.Start), RangeEnd: []byte(keys.End)}
}

func (a *auth) RoleGrantPermission(ctx context.Context, request *pb.AuthRoleGrantPermissionRequest) (*pb.AuthRoleGrantPermissionResponse, error) {
	if !proto.Equal(request.Perm, permissionOf(request.Name)) {
		return nil, errOtherRole
	}
	_, err := a.find(ctx, request.Name, isUser, refusal{rpctypes.ErrGRPCRoleNotFound})
	return &pb.AuthRoleGrantPermissionResponse{Header: a.lastHeader()}, err
}

func (a *auth) RoleGet(ctx context.Context, request *pb.AuthRoleGetRequest) (*pb.AuthRoleGetResponse, error) {
	_, err := a.role(ctx, request.Role)
	return &pb.AuthRoleGetResponse{Header: a.lastHeader(), Perm: []*authpb.Permission{permissionOf(request.Role)}}, err
}

func (a *auth) RoleList(ctx context.Context, _ *pb.AuthRoleListRequest) (*pb.AuthRoleListResponse, error) {
	roles, err := a.names(ctx, isRole)
	return &pb.AuthRoleListResponse{Header: a.lastHeader(), Roles: roles}, err
}

// RoleDelete keeps a tenant away from its keys.
func (a *auth) RoleDelete(ctx context.Context, request *pb.AuthRoleDeleteRequest) (*pb.AuthRoleDeleteResponse, error) {
	found, err := a.role(ctx, request.Role)
	if err == nil {
		err = found.SetGrant(ctx, engine.Ungranted)
	}
	return &pb.AuthRoleDeleteResponse{Header: a.lastHeader()}, err
}
