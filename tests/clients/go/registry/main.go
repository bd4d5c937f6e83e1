// Command registry uses a schema registry through franz-go's sr client. It exits with an error at the first answer that
// is not what a registry must give.
//
//	registry URL tour                 calls every route that the client has for what Siltlog supports
//	registry URL register SUBJECT...  registers a schema for each line of stdin under each subject, and prints the line,
//	                                  the subject, the id and the version
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"reflect"
	"time"

	"github.com/twmb/franz-go/pkg/sr"
)

var ctx = context.Background()

func main() {
	log.SetFlags(log.Lshortfile)
	client := must(sr.NewClient(sr.URLs(os.Args[1])))
	if os.Args[2] == "tour" {
		tour(client)
	} else {
		register(client, os.Args[3:])
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Output(2, err.Error())
		os.Exit(1)
	}
	return value
}

func expect(actual, expected any) {
	if !reflect.DeepEqual(actual, expected) {
		log.Output(2, fmt.Sprintf("got %#v, expected %#v", actual, expected))
		os.Exit(1)
	}
}

// errorCode returns the registry's error code, or 0 if the call did not end in one.
func errorCode[T any](_ T, err error) int {
	var response *sr.ResponseError
	if errors.As(err, &response) {
		return response.ErrorCode
	}
	return 0
}

// record returns an Avro record with one optional field. Any two of these are compatible.
func record(field string) sr.Schema {
	const format = `{"type": "record", "name": "R", "fields": [{"name": %q, "type": "int", "default": 0}]}`
	return sr.Schema{Schema: fmt.Sprintf(format, field)}
}

// register tries again while the node is down, as an application would.
func register(client *sr.Client, subjects []string) {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		for _, subject := range subjects {
			created, err := client.CreateSchema(ctx, subject, record(lines.Text()))
			for err != nil && errorCode(created, err) == 0 {
				time.Sleep(20 * time.Millisecond)
				created, err = client.CreateSchema(ctx, subject, record(lines.Text()))
			}
			fmt.Println(lines.Text(), subject, must(created, err).ID, created.Version)
		}
	}
}

func tour(client *sr.Client) {
	const subject, base = "a/b c+d", "common/money.proto"
	expect(must(client.SupportedTypes(ctx)), []sr.SchemaType{sr.TypeAvro, sr.TypeProtobuf, sr.TypeJSON})
	first := must(client.CreateSchema(ctx, subject, record("one")))
	second := must(client.CreateSchema(sr.WithParams(ctx, sr.Normalize), subject, record("two")))
	expect([]int{first.ID, first.Version, second.ID, second.Version}, []int{1, 1, 2, 2})
	expect(must(client.LookupSchema(ctx, subject, record("one"))).Version, 1)
	expect(errorCode(client.LookupSchema(ctx, subject, record("three"))), 40403)
	expect(must(client.SchemaByVersion(ctx, subject, -1)).ID, 2)
	expect(must(client.SchemaByID(ctx, 1)).Schema, must(client.SchemaTextByID(ctx, 1)))
	expect(must(client.SchemaTextByVersion(ctx, subject, 1)), first.Schema.Schema)
	expect(must(client.SubjectVersions(ctx, subject)), []int{1, 2})
	expect(len(must(client.Schemas(ctx, subject))), 2)
	expect(must(client.SubjectsByID(ctx, 2)), []string{subject})
	expect(must(client.SchemaVersionsByID(ctx, 2)), []sr.SubjectVersion{{Subject: subject, Version: 2}})

	required := sr.Schema{Schema: `{"type": "record", "name": "R", "fields": [{"name": "needed", "type": "int"}]}`}
	verdict := must(client.CheckCompatibility(sr.WithParams(ctx, sr.Verbose), subject, -2, required))
	expect([]any{verdict.Is, len(verdict.Messages)}, []any{false, 1})
	expect(errorCode(client.CreateSchema(ctx, subject, required)), 40901)
	set := client.SetCompatibility(ctx, sr.SetCompatibility{Level: sr.CompatNone}, subject)[0]
	expect(must(set.Level, set.Err), sr.CompatNone)
	expect(must(client.CheckCompatibility(ctx, subject, -1, required)).Is, true)
	expect(client.Compatibility(ctx, subject)[0].Level, sr.CompatNone)
	expect(client.ResetCompatibility(ctx, subject)[0].Err, nil)
	expect(client.Compatibility(sr.WithParams(ctx, sr.DefaultToGlobal), subject)[0].Level, sr.CompatBackward)

	money := sr.Schema{Type: sr.TypeProtobuf, Schema: `syntax = "proto3"; message Money { int64 cents = 1; }`}
	must(client.CreateSchema(ctx, base, money))
	order := must(client.CreateSchema(ctx, "orders", sr.Schema{
		Type:       sr.TypeProtobuf,
		Schema:     `syntax = "proto3"; import "common/money.proto"; message Order { Money total = 1; }`,
		References: []sr.SchemaReference{{Name: base, Subject: base, Version: 1}},
	}))
	expect(must(client.SchemaReferences(ctx, base, 1)), []sr.SubjectSchema{order})
	expect(errorCode(client.DeleteSubject(ctx, base, sr.SoftDelete)), 42206)
	expect(len(must(client.AllSchemas(ctx))), 4)

	expect(client.SetMode(ctx, sr.ModeImport, "moved")[0].Err, nil)
	moved := must(client.CreateSchemaWithIDAndVersion(ctx, "moved", record("moved"), 70, 7))
	expect([]any{moved.ID, moved.Version, client.Mode(ctx, "moved")[0].Mode}, []any{70, 7, sr.ModeImport})
	expect(client.ResetMode(ctx, "moved")[0].Err, nil)
	expect(client.Mode(ctx)[0].Mode, sr.ModeReadWrite)

	expect(client.DeleteSchema(ctx, subject, 1, sr.SoftDelete), nil)
	expect(must(client.DeleteSubject(ctx, subject, sr.SoftDelete)), []int{2})
	expect(must(client.Subjects(ctx)), []string{base, "moved", "orders"})
	expect(len(must(client.Subjects(sr.WithParams(ctx, sr.ShowDeleted)))), 4)
	expect(must(client.DeleteSubject(ctx, subject, sr.HardDelete)), []int{1, 2})
	expect(errorCode(client.SchemaByID(ctx, 1)), 40403)
}
