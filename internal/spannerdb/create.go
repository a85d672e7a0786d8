package spannerdb

import (
	"context"
	"fmt"
	"time"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	instance "cloud.google.com/go/spanner/admin/instance/apiv1"
	"cloud.google.com/go/spanner/admin/instance/apiv1/instancepb"
	"google.golang.org/api/option"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/schema"
)

// schemaTimeout is generous because production DDL takes minutes.
const schemaTimeout = 15 * time.Minute

// EnsureSchema creates what is missing of the schema. On the emulator it also
// creates the instance and the database, which elsewhere cost money.
func EnsureSchema(ctx context.Context, name Name, options ...option.ClientOption) error {
	quick, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	if OnEmulator() {
		if err := CreateDatabase(quick, name, options...); err != nil {
			return Explain(name, err)
		}
	}
	client, err := Dial(ctx, name, options...)
	if err != nil {
		return err
	}
	defer client.Close()
	state, err := schema.Inspect(quick, client.Spanner)
	if err != nil || state.Problem(name.String()) == nil {
		return Explain(name, err)
	}
	admin, err := dialAdmin(ctx, name, options)
	if err != nil {
		return Explain(name, err)
	}
	defer admin.Close()
	slow, cancel := context.WithTimeout(ctx, schemaTimeout)
	defer cancel()
	return Explain(name, schema.Apply(slow, client.Spanner, admin))
}

// SetVersionRetention sets how long the database keeps old versions of its rows.
func SetVersionRetention(ctx context.Context, name Name, period time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, schemaTimeout)
	defer cancel()
	admin, err := dialAdmin(ctx, name, nil)
	if err != nil {
		return Explain(name, err)
	}
	defer admin.Close()
	return Explain(name, schema.Update(ctx, admin, name.String(), []string{schema.SetVersionRetention(name.Database, period)}))
}

// CreateDatabase creates an empty database unless it exists, and on the emulator its instance.
func CreateDatabase(ctx context.Context, name Name, options ...option.ClientOption) error {
	if OnEmulator() {
		if err := createEmulatorInstance(ctx, name, options); err != nil && status.Code(err) != codes.AlreadyExists {
			return err
		}
	}
	admin, err := dialAdmin(ctx, name, options)
	if err != nil {
		return err
	}
	defer admin.Close()
	// DDL takes no parameters. ParseName lets no quote through.
	operation, err := admin.CreateDatabase(ctx, &databasepb.CreateDatabaseRequest{
		Parent:          name.InstanceName(),
		CreateStatement: fmt.Sprintf("CREATE DATABASE `%s`", name.Database),
	})
	if err == nil {
		_, err = operation.Wait(ctx)
	}
	if status.Code(err) == codes.AlreadyExists {
		return nil
	}
	return err
}

func dialAdmin(ctx context.Context, name Name, options []option.ClientOption) (*database.DatabaseAdminClient, error) {
	options, err := name.Connection.clientOptions(options)
	if err != nil {
		return nil, err
	}
	return database.NewDatabaseAdminClient(ctx, options...)
}

func createEmulatorInstance(ctx context.Context, name Name, options []option.ClientOption) error {
	options, err := name.Connection.clientOptions(options)
	if err != nil {
		return err
	}
	admin, err := instance.NewInstanceAdminClient(ctx, options...)
	if err != nil {
		return err
	}
	defer admin.Close()
	project := "projects/" + name.Project
	operation, err := admin.CreateInstance(ctx, &instancepb.CreateInstanceRequest{
		Parent:     project,
		InstanceId: name.Instance,
		Instance:   &instancepb.Instance{Config: project + "/instanceConfigs/emulator-config", DisplayName: name.Instance, NodeCount: 1},
	})
	if err == nil {
		_, err = operation.Wait(ctx)
	}
	return err
}

// InspectSchema returns the schema of a database, whether or not this code can serve it.
func InspectSchema(ctx context.Context, name Name) (schema.State, error) {
	ctx, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	client, err := Dial(ctx, name)
	if err != nil {
		return schema.State{}, err
	}
	defer client.Close()
	return schema.Inspect(ctx, client.Spanner)
}
