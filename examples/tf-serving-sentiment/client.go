// A TensorFlow Serving client. With the tensorflow extra installed:
//
//	sagemaker-hf optimize distilbert/distilbert-base-uncased-finetuned-sst-2-english --engine tensorflow --output saved
//	sagemaker-hf serve saved --name sentiment --port 8501
//	go run client.go "The soup was lovely."
package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net/http"
)

type answer struct {
	Error       string
	Predictions [][]struct {
		Label string
		Score float64
	}
}

func main() {
	server := flag.String("server", "http://127.0.0.1:8501", "the server's URL")
	flag.Parse()

	body, err := json.Marshal(map[string][]string{"instances": flag.Args()})
	if err != nil {
		log.Fatal(err)
	}
	reply, err := http.Post(*server+"/v1/models/sentiment:predict", "application/json", bytes.NewReader(body))
	if err != nil {
		log.Fatal(err)
	}
	defer reply.Body.Close()

	var result answer
	if err := json.NewDecoder(reply.Body).Decode(&result); err != nil {
		log.Fatal(err)
	}
	if reply.StatusCode != http.StatusOK {
		log.Fatalf("%s: %s", reply.Status, result.Error)
	}
	for _, labels := range result.Predictions {
		fmt.Printf("%s %.4f\n", labels[0].Label, labels[0].Score)
	}
}
