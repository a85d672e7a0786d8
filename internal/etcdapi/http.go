package etcdapi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"k8s.io/component-base/metrics/legacyregistry"
)

const healthTimeout = 5 * time.Second

var errShuttingDown = errors.New("the server is shutting down")

// OperatorHandler serves the HTTP paths with nothing hidden, for a port that tenants cannot reach.
func (s *Server) OperatorHandler() http.Handler { return s.handler(true) }

// HealthHandler serves the HTTP paths that anyone may see.
func (s *Server) HealthHandler() http.Handler { return s.handler(false) }

// handler keeps the metrics and the causes of failures for the operator, as both can tell of other tenants.
func (s *Server) handler(forOperator bool) http.Handler {
	notReady := func(r *http.Request) string {
		switch err := s.ready(r.Context()); {
		case err == nil:
			return ""
		case forOperator:
			return err.Error()
		default:
			return "not ready"
		}
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /version", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, http.StatusOK, map[string]string{"etcdserver": version, "etcdcluster": version})
	})
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, r *http.Request) {
		if reason := notReady(r); reason != "" {
			writeJSON(w, http.StatusServiceUnavailable, map[string]string{"health": "false", "reason": reason})
			return
		}
		writeJSON(w, http.StatusOK, map[string]string{"health": "true", "reason": ""})
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if reason := notReady(r); reason != "" {
			http.Error(w, reason, http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	// A restart would not bring Spanner back.
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	if forOperator {
		mux.Handle("GET /metrics", legacyregistry.Handler())
	}
	return mux
}

// servable returns why the replica should get no clients, as far as that is known without asking Spanner.
func (s *Server) servable() error {
	if s.leaving.Load() || s.draining.Err() != nil {
		return errShuttingDown
	}
	return s.backend.Servable()
}

func (s *Server) ready(ctx context.Context) error {
	if err := s.servable(); errors.Is(err, errShuttingDown) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	if _, err := s.engine.ReadRevisions(ctx); err != nil {
		return fmt.Errorf("reading from %s: %w", s.engine.Database(), err)
	}
	if moving := s.backend.Moving; moving != nil && moving.Switched().Err() == nil {
		if _, err := moving.Etcd().Now(ctx); err != nil {
			return err
		}
	}
	return s.backend.Servable()
}

func writeJSON(w http.ResponseWriter, code int, fields map[string]string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(fields) // The client has gone.
}
