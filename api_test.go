package muster_test

import (
	"fmt"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/muster/muster/internal/testkit"
)

func TestTheAPIIsAsListedAndNamesNothingInternal(t *testing.T) {
	pkg, err := build.ImportDir(".", 0)
	if err != nil {
		t.Fatal(err)
	}
	var all []string
	for _, name := range pkg.GoFiles {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		lines := exports(file)
		for _, imported := range file.Imports {
			from, _ := strconv.Unquote(imported.Path.Value)
			for _, line := range lines {
				if strings.Contains(from, "/internal/") && strings.Contains(line, path.Base(from)+".") {
					t.Errorf("%s shows in the API: %s", from, line)
				}
			}
		}
		all = append(all, lines...)
	}
	slices.Sort(all)
	testkit.CheckList(t, "api/go.txt", all)
}

// exports has a line for each exported function, method, type, field, constant and variable.
func exports(file *ast.File) (lines []string) {
	for _, decl := range file.Decls {
		switch decl := decl.(type) {
		case *ast.FuncDecl:
			if !decl.Name.IsExported() {
				continue
			}
			name := decl.Name.Name + typeParameters(decl.Type.TypeParams)
			if decl.Recv != nil {
				name = "(" + types.ExprString(decl.Recv.List[0].Type) + ") " + name
			}
			lines = append(lines, "func "+name+strings.TrimPrefix(types.ExprString(decl.Type), "func"))
		case *ast.GenDecl:
			lines = append(lines, declared(decl)...)
		}
	}
	return lines
}

func declared(decl *ast.GenDecl) (lines []string) {
	var value string // a constant without one repeats the last
	for i, spec := range decl.Specs {
		switch spec := spec.(type) {
		case *ast.TypeSpec:
			if !spec.Name.IsExported() {
				continue
			}
			name := "type " + spec.Name.Name + typeParameters(spec.TypeParams)
			structure, isStruct := spec.Type.(*ast.StructType)
			if !isStruct {
				lines = append(lines, name+" "+types.ExprString(spec.Type))
				continue
			}
			lines = append(lines, name+" struct")
			for _, field := range fields(structure.Fields) {
				if token.IsExported(field) {
					lines = append(lines, name+" struct, "+field)
				}
			}
		case *ast.ValueSpec:
			if spec.Type != nil || spec.Values != nil {
				value = ""
			}
			if spec.Type != nil {
				value += " " + types.ExprString(spec.Type)
			}
			for _, expr := range spec.Values {
				value += " = " + types.ExprString(expr)
			}
			for _, name := range spec.Names {
				if name.IsExported() {
					lines = append(lines, fmt.Sprint(decl.Tok, " ", name, strings.ReplaceAll(value, "iota", strconv.Itoa(i))))
				}
			}
		}
	}
	return lines
}

func typeParameters(list *ast.FieldList) string {
	if list == nil {
		return ""
	}
	return "[" + strings.Join(fields(list), ", ") + "]"
}

func fields(list *ast.FieldList) (all []string) {
	for _, field := range list.List {
		if field.Names == nil {
			all = append(all, strings.TrimPrefix(types.ExprString(field.Type), "*")+" (embedded)")
		}
		for _, name := range field.Names {
			all = append(all, name.Name+" "+types.ExprString(field.Type))
		}
	}
	return all
}
